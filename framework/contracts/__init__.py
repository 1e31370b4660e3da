"""What a plugin sees: protocols, records, options, hooks and the tokenizer."""
