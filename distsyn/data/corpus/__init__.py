"""Reads raw text corpora as documents and paragraphs."""
