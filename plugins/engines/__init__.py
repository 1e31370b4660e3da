"""Engines: what answers."""
