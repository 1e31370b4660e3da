"""A second core, on `transformers.generate`: for any model that generates text, and to measure against."""
