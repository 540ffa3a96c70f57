"""The step: which tokens it computes, in which blocks, and what it commits."""
