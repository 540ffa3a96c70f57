"""`typedraft learn-draft`: trains an EAGLE-3 head on a model's own answers."""
