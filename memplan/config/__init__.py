"""`memplan.toml`, or `[tool.memplan]` in `pyproject.toml`."""
