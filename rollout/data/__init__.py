"""From task files to groups of prompts."""
