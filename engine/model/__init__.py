"""The Llama-family decoder and its loading."""
