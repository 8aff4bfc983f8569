"""Reports in the formats that CI services read."""
