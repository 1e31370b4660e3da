"""A request's way in and out: fields, prompts, catalogs and text. It holds no tensors."""
