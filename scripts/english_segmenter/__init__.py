"""Trains and scores the segmenter of the included English parser."""
