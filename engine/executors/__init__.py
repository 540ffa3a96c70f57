"""Runs the spans of a step through a model, on a CPU or a GPU."""
