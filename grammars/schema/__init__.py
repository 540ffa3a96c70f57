"""JSON Schema: reading and validating it, and turning it into a grammar."""
