"""Fixes for a job that does not fit. Each is simulated before it is offered."""
