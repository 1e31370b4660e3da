"""The inference engine, as a library and as a server."""
