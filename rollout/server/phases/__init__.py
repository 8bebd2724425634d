"""Prefill and decode on separate servers: the link between them, vLLM's connector, and the handover of a cache."""
