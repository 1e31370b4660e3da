"""What the layers keep for a sequence, who holds which page of it, and where that lies on the device."""
