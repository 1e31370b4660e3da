"""What the layers keep for a sequence, and who holds which page of it."""
