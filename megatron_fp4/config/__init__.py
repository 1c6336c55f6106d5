"""The configuration: its sections and keys, the precision recipes, and its YAML files."""
