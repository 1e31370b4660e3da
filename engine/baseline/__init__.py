"""A second core, on `transformers.generate`: for any causal model, and to measure against."""
