"""Config base classes, YAML recipes with command-line overrides, and plugin loading."""
