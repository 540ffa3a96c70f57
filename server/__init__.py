"""The command line and the OpenAI-compatible server."""
