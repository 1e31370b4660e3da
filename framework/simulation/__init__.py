"""A model of one batching server: its profile, and a scheduler that follows it. It has no clock."""
