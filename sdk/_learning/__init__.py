"""Scoring on labelled rows, and learning an adapter from them."""
