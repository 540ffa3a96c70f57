"""Jobs of many rows, which can be resumed."""
