"""Training in low precision: `Linear`, its state, and converting a model's layers to it."""
