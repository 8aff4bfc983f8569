"""What `--json` prints for the commands that give more than one record."""
