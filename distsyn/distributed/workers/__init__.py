"""The driver's side of the Ray worker pool."""
