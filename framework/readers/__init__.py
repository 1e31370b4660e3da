"""Reads the files that users bring, for the datasets and for the engine's catalogs alike."""
