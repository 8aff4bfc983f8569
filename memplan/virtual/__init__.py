"""The virtual GPU: runs a CUDA program on meta tensors and records what it allocates.

It patches torch for the whole process, so it only ever runs in a child. Every private torch name lives here.
"""
