"""Plots of metrics and of model internals."""
