"""`typedraft review`: a local page on which a person checks a job, and so makes labels."""
