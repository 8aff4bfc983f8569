"""The values in virtual tensors: those that are known, and those that must be invented."""
