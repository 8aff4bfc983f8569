"""One reader, and where there is one a writer, for each kind of JSON, YAML or TOML profile."""
