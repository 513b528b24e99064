"""Tuning. `models.tune` tunes a model and `kernels.tune_kernels` single kernels; both search with `loop`."""
