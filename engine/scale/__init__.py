"""Engines and parts of engines in other processes: ranks, replicas and split prefill."""
