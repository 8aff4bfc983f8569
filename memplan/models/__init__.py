"""Builds a named model and runs its step. It imports torch, so only child processes load it."""
