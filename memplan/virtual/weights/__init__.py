"""Checkpoints whose weights are neither downloaded nor read. Their shapes and dtypes are all that memory hangs on."""
