"""Programs whose largest allocation comes late or rarely."""
