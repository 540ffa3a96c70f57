"""The loop that asks the model and runs its tools."""
