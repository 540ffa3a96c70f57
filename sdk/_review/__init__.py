"""Results as a person checks them: a static page, and `typedraft review` with its export."""
