"""From a log to the out-of-memory error in it, its figures and its cause. Nothing here imports torch."""
