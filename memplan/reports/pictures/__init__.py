"""Where the memory goes, as a page and as a snapshot for PyTorch's viewer."""
