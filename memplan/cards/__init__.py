"""The cards that a question is about, the ones in this machine, and what a full one says."""
