"""One kernel interface: on plain torch, on native CPU code, and on Triton."""
