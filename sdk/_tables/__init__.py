"""Reads the rows of tables, as people save them."""
