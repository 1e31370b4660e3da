"""Metrics: what to report."""
