"""Results as text. A report and its JSON come from the same object."""
