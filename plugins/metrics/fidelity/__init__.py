"""Whether a server is still the same model: a reference reads the answers that the load got."""
