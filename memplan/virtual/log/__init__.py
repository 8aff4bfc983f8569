"""Records allocations and frees, and cuts from that record the part that stands for a long run."""
