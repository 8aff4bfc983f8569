"""Predictions beside what was measured on an H100. Scoring needs no GPU."""
