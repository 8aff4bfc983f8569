"""One interface for whatever memplan can size, and how each kind of job is traced and probed."""
