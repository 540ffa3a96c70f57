"""Training: an adapter from labelled rows, and a draft head from prompts."""
