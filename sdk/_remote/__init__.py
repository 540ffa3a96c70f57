"""The SDK over a typedraft server."""
