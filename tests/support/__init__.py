"""Models, servers and data that tests set up."""
