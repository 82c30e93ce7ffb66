"""The classic experiments of LLM serving, as one command."""
