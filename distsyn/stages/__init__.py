"""The stage interface, the registry, and one module per stage. A stage maps a config to an output directory."""
