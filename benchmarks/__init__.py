"""Measurements of memplan: its speed, and its agreement with a real GPU."""
