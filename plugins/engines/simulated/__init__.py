"""The engine that predicts what a server would do, from its profile."""
