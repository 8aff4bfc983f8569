"""Answers a call that was traced before from memory, so that a program can run for tens of thousands of steps."""
