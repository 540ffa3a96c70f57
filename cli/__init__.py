"""The `typedraft` command."""
