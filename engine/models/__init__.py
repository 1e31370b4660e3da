"""The model families, their layers and their loading."""
