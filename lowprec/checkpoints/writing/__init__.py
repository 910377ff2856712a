"""Converting the weights, and putting the output in place whole."""
