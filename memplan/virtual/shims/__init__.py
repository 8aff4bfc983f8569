"""Stand-ins for the parts of torch's API that need a real GPU."""
