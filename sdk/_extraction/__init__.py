"""`LLM.extract`: whatever gets right answers from a text. docs/accuracy.md has the reasons."""
