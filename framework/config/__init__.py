"""From YAML files, plugins and the command line to checked points."""
