"""Sees every operator of a job, and makes the choices that torch would make for CUDA tensors."""
