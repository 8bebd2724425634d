"""Experience: prompts go to the servers, and come back as scored samples."""

from rollout.plugins import load_function
from rollout.sample import Sample
from rollout.settings import Args

__all__ = ["Args", "Sample", "load_function"]
