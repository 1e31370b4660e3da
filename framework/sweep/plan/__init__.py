"""Finds in simulation how many replicas some traffic needs, and confirms that on the real server."""
