"""One measurement: planning it, preparing its requests, and judging what came of it."""
