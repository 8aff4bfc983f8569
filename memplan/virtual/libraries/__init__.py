"""One file for each outside library that is patched. None of them imports its library."""
