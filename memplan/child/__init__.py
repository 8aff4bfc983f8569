"""Child processes, in which everything that imports torch runs."""
