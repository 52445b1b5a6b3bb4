"""Layers that operate on packed batches."""
