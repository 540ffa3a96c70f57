"""Sampling, verification, stop rules and the plain types that every layer shares."""
