"""Datasets: what to send."""
