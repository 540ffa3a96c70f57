"""One kernel interface, on plain torch and on native CPU code."""
