"""Models on packed weights: choosing the weights, packing them, and the modules that run them."""
