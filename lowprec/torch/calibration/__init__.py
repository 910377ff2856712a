"""Running a model on text, to learn what each weight multiplies. Its modules import PyTorch.

`blocks`, `inputs`, `real_tokens` and `precision` serve any PyTorch model, and know nothing of
checkpoints or of transformers.
"""
