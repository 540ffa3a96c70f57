"""All that cli/, server/ and bench/ use of the SDK beside its public API. It is not public."""
