"""What `typedraft learn-draft` runs."""

from typedraft._learning.draft_head.learn_draft import Asked, learn_draft

__all__ = ["Asked", "learn_draft"]
