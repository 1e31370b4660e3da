"""The cores and memory of this process."""
