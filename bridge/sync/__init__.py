"""Versions as HuggingFace folders, and the commands that pass versions on."""
