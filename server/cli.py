"""Where installed `typedraft` commands, and programs, find `main`."""

from typedraft.cli.main import main

__all__ = ["main"]
