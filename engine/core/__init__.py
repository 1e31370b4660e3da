"""The built-in core, which sees token ids only: scheduling, steps and searches."""
