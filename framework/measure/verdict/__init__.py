"""Says whether a measurement can be trusted, and if not, why."""
