"""What `extract` fits to a user's examples: taggers, and the selector among candidates."""
