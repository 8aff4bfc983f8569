"""Reads and writes the frames of CPython, which Python itself does not offer. It knows nothing of torch."""
