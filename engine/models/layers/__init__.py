"""The kinds of layer that models are made of. Each describes itself, declares its cache and loads itself."""
