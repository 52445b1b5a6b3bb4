"""Maintainers' scripts. The wheel does not include them."""
