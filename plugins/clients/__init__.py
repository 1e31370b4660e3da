"""Clients: how to send it."""
