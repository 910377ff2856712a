"""Finding a model's files, and opening its config and headers."""
