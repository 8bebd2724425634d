"""Tandem's Orbax checkpoints, and their conversion to and from HuggingFace folders. Needs the `trainer` extra."""
