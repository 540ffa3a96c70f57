"""Labelled rows: reading them, checking them, and scoring results against them."""
