"""What each operator allocates: its schema, and the rules for kernels that need more than their outputs."""
