"""The plain data that the other layers pass along."""
