"""Aggregates runs into tables and renders them."""
