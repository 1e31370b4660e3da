"""Runs a list of points: here, on other machines, or as a search asks for them."""
