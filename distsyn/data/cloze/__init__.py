"""Cloze (fill-in-the-blank) questions: reading, classification by type, deduplication and generation."""
