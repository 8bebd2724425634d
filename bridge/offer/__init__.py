"""Gives a server that has no model the config, the tokenizer, the settings and an adapter's base: a source's offer."""
