"""JSON and YAML, parsed so that every value keeps its place in the file."""
