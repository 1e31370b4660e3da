"""Sends sessions when they are due, from one process or several. It knows nothing of tokens."""
