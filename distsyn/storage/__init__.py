"""Atomic writes, locks, fingerprints, and one class for each directory format."""
