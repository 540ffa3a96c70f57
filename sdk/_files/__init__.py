"""Reads texts from tables and documents, as people save them."""
