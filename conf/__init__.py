"""The root config and the presets."""
