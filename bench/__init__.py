"""Measures speed and accuracy."""
