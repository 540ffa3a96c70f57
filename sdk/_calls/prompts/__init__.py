"""From a prompt and its options to token ids."""
