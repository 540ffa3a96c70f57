"""Guesses at the next tokens, and the choice of how many to verify."""
