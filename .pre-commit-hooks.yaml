- id: memplan-check
  name: GPU memory of the profiles in memplan.toml
  entry: memplan check
  language: python
  additional_dependencies: [timm, "transformers>=5.0", peft, bitsandbytes]
  # A factory or a command in the config may depend on any Python file.
  files: \.(py|jsonc?|ya?ml|toml|sh|bash|sbatch|slurm)$
  pass_filenames: false

# Set `files` in your own config, to say which files are profiles.
- id: memplan-check-files
  name: GPU memory of the changed profiles
  entry: memplan check
  language: python
  additional_dependencies: [timm, "transformers>=5.0", peft, bitsandbytes]
  files: (^|/)profiles/.*\.(jsonc?|ya?ml|sh|bash|sbatch|slurm)$
  require_serial: true
