"""One reader for each published dataset format."""
