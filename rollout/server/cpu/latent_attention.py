"""Decoding over a paged cache of latents, which a server uses if `VLLM_MLA_DISABLE` is 0."""

from torch import Tensor


def decode(output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, seq_lens: Tensor) -> None:
    """Write each request's attention over its cache to `output`, which is [requests, heads, latent features].

    A token's entry in the cache is every head's key. Its first features, the latent, are also every head's value.
    """
    pages = cache.view(len(cache), -1, cache.shape[-1])
    for request, length in enumerate(seq_lens.tolist()):
        blocks = block_table[request, : -(-length // pages.shape[1])]
        keys = pages[blocks].flatten(0, 1)[:length]
        weights = (scale * query[request] @ keys.T).softmax(-1)
        output[request] = weights @ keys[:, : output.shape[-1]]
