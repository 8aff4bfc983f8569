"""Operators for which torch picks other kernels on CUDA than on meta tensors."""
