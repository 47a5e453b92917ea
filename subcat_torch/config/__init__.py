"""The settings schema, and its composition from the YAML presets."""
