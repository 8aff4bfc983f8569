"""`torch.compile` without a compiler."""
