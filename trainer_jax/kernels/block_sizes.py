"""How many tokens the head and plain attention take at a time. The memory plan reads these too, so they need no JAX."""

# Plain attention holds the scores of at most this many pairs of a query and a key, for each head.
MAX_SCORES = 2048**2
# cuDNN's backward pass holds this many arrays of the queries' size: copies of five inputs, three results, its workspace
# and float32 sums.
CUDNN_SCRATCH_ARRAYS = 16


def head_chunk(tokens: int) -> int:
    """Return for how many of a device's `tokens` the head computes logits at a time."""
    return min(1024, -(-tokens // 4))


def query_block(queries: int, keys: int) -> int:
    """Return how many of a device's `queries` plain attention takes at a time."""
    return min(queries, max(1, MAX_SCORES // keys))
