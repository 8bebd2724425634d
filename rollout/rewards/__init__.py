"""Scores samples, with built-in graders and users' functions."""
