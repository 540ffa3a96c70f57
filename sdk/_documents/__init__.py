"""From a file to its text, and where each word stands on its pages."""
