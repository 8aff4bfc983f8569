"""Files that list GPU jobs: reading them without running anything, and changing them in place."""
