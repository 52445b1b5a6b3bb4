"""Loads Hugging Face models and runs them on packed batches."""
