"""Sentence splitting and tokenization for the built-in parser."""
