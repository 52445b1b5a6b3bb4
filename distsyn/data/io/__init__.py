"""The input layer: path -> files -> format -> records."""
