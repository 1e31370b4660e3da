"""Choosing tokens: sampling and beam search."""
