"""Engines in other processes: workers and replicas."""
