"""Output layers and their decoding."""
