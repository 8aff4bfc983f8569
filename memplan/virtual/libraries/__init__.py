"""One file for each outside library that is patched."""
