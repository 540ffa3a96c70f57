"""The step loop: scheduler, KV blocks, models and kernels."""
