"""Cuts a packed row's mask into pieces that a library can compute: rectangles, and causal triangles.

Each pair of a query and a key that it sees lies in exactly one piece. Here A and B continue the shared prefix P:

        P   A   B
    P  own
    A  pre own
    B  pre     own

Pieces have any size, and a compiled call has one. So each piece goes to the first of a few shapes that holds it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

# The shapes of each kind of piece, as the divisors of the longest possible piece that give the queries and the keys.
OWN_SHAPES = ((64, 64), (16, 16), (4, 4), (2, 2), (1, 1))
PREFIX_SHAPES = ((32, 32), (4, 4), (1, 8), (1, 1))
EDGE_SHAPES = ((8, 8), (1, 1))
# Small pieces are computed together, as many as have this share of the row's tokens.
BATCH_SHARE = 1 / 4


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int


class Kind(NamedTuple):
    """A kind of piece. No two pieces of one kind have a query in common."""

    causal: bool
    """Whether a piece's query i sees only its keys up to i. Otherwise it sees them all."""
    step: int
    """It is -1 if a piece's queries and keys run backwards from their first columns, and otherwise 1."""
    window: int | None
    shapes: list[Shape]


class Spans(NamedTuple):
    """The first column and the number of each piece's queries or keys."""

    firsts: Int[Array, "pieces"]
    lengths: Int[Array, "pieces"]

    def columns(self, size: int, step: int, tokens: int) -> Int[Array, "pieces size"]:
        """List each piece's columns. Those past its length are distinct, and lie beyond the row's `tokens`."""
        places = jnp.arange(size)
        beyond = tokens + jnp.arange(len(self.firsts) * size).reshape(-1, size)
        return jnp.where(places < self.lengths[:, None], self.firsts[:, None] + step * places, beyond)


class Pieces(NamedTuple):
    """A row's pieces of one kind, sorted by their shape."""

    queries: Spans
    keys: Spans
    bounds: Int[Array, "shapes+1"]
    """Where the pieces of each shape begin, and where the last ones end."""

    def batches(self, shape: int, size: int) -> Array:
        """Count the batches of this `size` that the pieces of the shape with this number fill."""
        return -((self.bounds[shape] - self.bounds[shape + 1]) // size)

    def batch(self, shape: int, size: int, number: Array) -> tuple[Spans, Spans]:
        """Return the queries and keys of one batch. The last batch is filled with empty pieces."""
        places = self.bounds[shape] + number * size + jnp.arange(size)
        places = jnp.where(places < self.bounds[shape + 1], places, len(self.queries.firsts))
        queries, keys = jax.tree.map(lambda x: x.at[places].get(mode="fill", fill_value=0), (self.queries, self.keys))
        return queries, keys


def kinds_for(tokens: int, window: int | None, multiple: int) -> list[Kind]:
    """List the kinds of piece in a row of `tokens`. The sides of their shapes are multiples of `multiple`."""

    def shapes(longest: int, divisors: tuple[tuple[int, int], ...]) -> list[Shape]:
        sides = (tuple(-(-longest // (divisor * multiple)) * multiple for divisor in pair) for pair in divisors)
        return [Shape(max(1, int(BATCH_SHARE * tokens / pair[0])), *pair) for pair in dict.fromkeys(sides)]

    if window is None or window >= tokens:
        return [Kind(True, 1, None, shapes(tokens, OWN_SHAPES)), Kind(False, 1, None, shapes(tokens, PREFIX_SHAPES))]
    return [
        Kind(True, 1, window, shapes(tokens, OWN_SHAPES)),
        Kind(False, 1, None, shapes(window, PREFIX_SHAPES)),
        Kind(True, -1, None, shapes(window, EDGE_SHAPES)),
    ]


def _sorted(kind: Kind, is_piece: Array, queries: Spans, keys: Spans) -> Pieces:
    fits = jnp.stack([(queries.lengths <= each.queries) & (keys.lengths <= each.keys) for each in kind.shapes])
    is_piece &= (queries.lengths > 0) & (keys.lengths > 0)
    shape = jnp.where(is_piece, fits.argmax(0), len(kind.shapes))
    order = jnp.argsort(shape)
    bounds = (shape < jnp.arange(len(kind.shapes) + 1)[:, None]).sum(1)
    queries, keys = jax.tree.map(lambda x: x[order], (queries, keys))
    return Pieces(queries, keys, bounds)


def cut(ends: Int[Array, "tokens"], kinds: list[Kind]) -> tuple[list[Pieces], Bool[Array, "tokens"]]:
    """Return the pieces of each kind, and the tokens that are in none because they are alone, as padding is.

    A run is a stretch of columns with the same end: a prefix, a response or a whole sequence. Every array here has an
    entry for each column, and a run's first column stands for it.
    """
    columns = jnp.arange(len(ends))
    is_first = ends != jnp.pad(ends, (1, 0))[:-1]
    is_last = ends != jnp.pad(ends, (0, 1))[1:]
    stops = jax.lax.cummin(jnp.where(is_last, columns + 1, len(ends)), reverse=True)
    runs = Spans(columns, stops - columns)

    is_prefix = is_first & (ends > stops)
    prefix = jax.lax.cummax(jnp.where(is_prefix, columns, 0))
    is_response = is_first & ~is_prefix & is_prefix[prefix] & (columns < ends[prefix])
    is_alone = is_first & is_last & ~is_prefix & ~is_response
    own = _sorted(kinds[0], is_first & ~is_alone, runs, runs)

    window = kinds[0].window
    if window is None:
        return [own, _sorted(kinds[1], is_prefix, Spans(stops, ends - stops), runs)], is_alone

    # A response's first queries reach the prefix. They all see its last keys. Of the keys before those, each query
    # sees one more than the next query does, which is a causal mask once both are reversed.
    prefix_stop, prefix_length = stops[prefix], runs.lengths[prefix]
    reaching = jnp.minimum(runs.lengths, window - 1)
    common = jnp.minimum(prefix_length, window - 1 - reaching)
    rectangles = Spans(columns, reaching), Spans(prefix_stop - common, common)
    edge_keys = Spans(prefix_stop - common - 1, jnp.minimum(prefix_length - common, reaching))
    edges = Spans(columns + reaching - 1, reaching), edge_keys
    return [own, _sorted(kinds[1], is_response, *rectangles), _sorted(kinds[2], is_response, *edges)], is_alone
