"""Makes new entries, and changes the flags of existing ones."""
