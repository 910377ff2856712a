"""Reading, comparing and converting model checkpoints. The command line is its public face."""
