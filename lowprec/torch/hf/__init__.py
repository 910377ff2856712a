"""Loading, running and saving models through transformers."""
