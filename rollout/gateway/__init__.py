"""Speaks the hosted models' APIs to an agent, and keeps the tokens that training needs."""
