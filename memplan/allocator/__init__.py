"""PyTorch's CUDA caching allocator, over integers."""
