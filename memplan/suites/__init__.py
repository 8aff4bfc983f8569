"""Many questions at once: `check`, `profile` and `matrix`."""
