"""`tandem serve`: vLLM behind the rollout service. Needs the `server` extra."""
