"""Answers questions about LLM serving, fast and truthfully."""
