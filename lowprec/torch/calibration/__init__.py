"""Running a model on sample inputs, to learn what each weight multiplies.

`calibrating` does so for a model in memory, and `calibrator` for a checkpoint. The modules that
they share know nothing of transformers.
"""
