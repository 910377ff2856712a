"""Running a model on text, to learn what each weight multiplies. Its modules import PyTorch.

`blocks` and `inputs` serve any PyTorch model, and know nothing of checkpoints or of transformers.
"""
