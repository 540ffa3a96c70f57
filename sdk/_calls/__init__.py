"""One call's path: plan, dispatch, attempts, reading, result."""
