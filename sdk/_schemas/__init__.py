"""From what is passed as `schema` to a grammar, and from the output to a typed value."""
