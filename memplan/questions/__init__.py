"""One file for each question that memplan answers about a single job."""
