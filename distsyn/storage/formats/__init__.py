"""One class for each output directory format."""
