"""Tool calls in each model's own format."""
