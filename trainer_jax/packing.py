"""Packs samples of any lengths into micro-batches of a few fixed shapes, so that few programs are compiled.

Samples with the same prompt share one copy of it, if the sampler also routed it to the same experts. Each response
sees only that copy and itself, so the gradient is the same as that of separate sequences.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollout.kept_tokens import MAX_KEPT, MAX_TOP_K, KeptTokens
from trainer_jax.balancing import Pieces, even_rows

# The row and the columns of each response in a micro-batch, keyed by its item's index.
Places = dict[int, tuple[int, slice]]
# The last micro-batch may be narrower. Its width is a multiple of a quarter of the usual one, or of this if larger.
NARROWEST = 128
# Up to `widest`, a row doubles until it holds its whole group, or is this many times as long as the group's prompt.
PROMPTS_WIDE = 4
# On the devices, all sets of kept tokens are padded to the first of these sizes that holds the largest.
KEPT_SIZES = (64, MAX_TOP_K, MAX_KEPT)


@dataclass
class Item:
    """A sample, cut after its last trained token. Later tokens, such as a tool's reply, cannot affect the loss."""

    tokens: list[int]
    columns: dict[str, np.ndarray]
    """Named arrays with a value for each response token. `mask`, which is 1 for a trained token, is always there."""
    experts: np.ndarray | None = None
    """The experts that the sampler chose, as [tokens, layers, per_token]. It may cover only the first tokens."""
    kept: KeptTokens | None = None
    """For each response token, the tokens over which its logprob is normalised. None stands for all of them."""

    @property
    def length(self) -> int:
        """The number of response tokens."""
        return len(self.columns["mask"])

    @property
    def trained(self) -> int:
        """The number of trained tokens."""
        return int(np.count_nonzero(self.columns["mask"]))


class Microbatch(NamedTuple):
    """Arrays of shape [rows, tokens]. Each column is one prediction: it reads `tokens` and is scored on `targets`.

    A row holds several sequences, and some share a prefix. `ends` says so for attention, and `parents` says the same
    for a layer that passes a state from token to token.
    """

    tokens: Any
    positions: Any
    """Each token's position in its own sequence."""
    ends: Any
    """The token in column c is visible to the columns from c to `ends[c] - 1`. Padding is visible only to itself."""
    targets: Any
    columns: dict[str, Any]
    """The items' per-token values, with zero for each token that is not trained."""
    experts: Any = None
    """The sampler's routing, as [rows, tokens, layers, per_token]. It is negative where the router is to choose."""
    parents: Any = None
    """The column of the token before this one in its sequence, or -1 for a first token and for padding.

    That is the previous column, except at the start of a response, which continues from the end of the shared prefix.
    """
    kept: Any = None
    """The tokens among which each target was sampled, as [rows, tokens, size] and padded with -1. None means all.

    `pack` gives them as `PackedSets`, and the engine pads them on their way to the devices.
    """


class PackedSets(NamedTuple):
    """A micro-batch's kept tokens without their padding, which would be most of their bytes."""

    counts: np.ndarray
    """The size of each set, as [rows, tokens]."""
    ids: np.ndarray
    """The sets, one after another, in row-major order."""
    size: int
    """The size to which each set is padded."""

    def padded(self, index: Any) -> np.ndarray:
        """Return one device's part of the padded array. `index` has the slices of its rows and tokens."""
        is_selected = np.zeros(self.counts.shape, bool)
        is_selected[index[:2]] = True
        is_set = np.arange(self.size) < self.counts[index[:2]][..., None]
        result = np.full(is_set.shape, -1, np.int32)
        result[is_set] = self.ids[is_selected.repeat(self.counts.ravel())]
        return result


class _Group(NamedTuple):
    """Responses that share one copy of their prompt."""

    prefix: tuple[int, ...]
    """The prompt without its last token. Each response has its own copy of that, to predict its first token."""
    items: list[tuple[int, Item]]
    """The items with their indices, the longest first."""

    @property
    def length(self) -> int:
        return len(self.prefix) + sum(item.length for _, item in self.items)

    @property
    def pairs(self) -> int:
        """The number of pairs of a query and a key that it sees, which is what attention's work grows with."""
        prefix = len(self.prefix)
        return _causal_pairs(prefix) + sum(_causal_pairs(item.length, prefix) for _, item in self.items)

    @property
    def least_width(self) -> int:
        """The narrowest row that holds the prefix with any one of the responses."""
        _, longest = self.items[0]
        return len(self.prefix) + longest.length

    def split(self, room: int) -> tuple["_Group", "_Group"]:
        """Return the part that fits into `room` tokens, and the rest."""
        taken = _Group(self.prefix, [])
        rest = _Group(self.prefix, [])
        room -= len(self.prefix)
        for index, item in self.items:
            if item.length <= room:
                taken.items.append((index, item))
                room -= item.length
            else:
                rest.items.append((index, item))
        return taken, rest

    def pieces(self) -> list[list[tuple[int, Item]]]:
        """Divide the items into sets that may go to different rows. Only a long response repays copying the prefix."""
        long = [[indexed] for indexed in self.items if indexed[1].length > len(self.prefix)]
        short = self.items[len(long) :]
        return [*long, short] if short else long


class _Row(NamedTuple):
    width: int
    groups: list[_Group]


def _causal_pairs(tokens: int, earlier: int = 0) -> int:
    """Count the keys that `tokens` consecutive queries see, if each also sees `earlier` tokens before them."""
    return tokens * earlier + tokens * (tokens + 1) // 2


def row_width(length: int, tokens_per_row: int) -> int:
    """Double `tokens_per_row` until it holds `length` tokens. Doubling keeps the number of shapes small."""
    width = tokens_per_row
    while width < length:
        width *= 2
    return width


def _narrow_widths(tokens_per_row: int, multiple: int) -> range:
    step = -(-max(tokens_per_row // 4, NARROWEST) // multiple) * multiple
    return range(step, tokens_per_row, step)


def row_widths(tokens_per_row: int, multiple: int, widest: int, longest: int, prompt: int | None = None) -> list[int]:
    """List every width that `pack` can make for samples of up to `longest` tokens and prompts of up to `prompt`."""
    prefix = (prompt or longest - 1) - 1
    last = row_width(max(longest - 1, min(PROMPTS_WIDE * prefix, widest)), tokens_per_row)
    widths = [*_narrow_widths(tokens_per_row, multiple), tokens_per_row]
    while widths[-1] < last:
        widths.append(2 * widths[-1])
    return widths


def _group_by_prefix(indexed: Iterable[tuple[int, Item]]) -> list[_Group]:
    by_prefix = defaultdict(list)
    for index, item in sorted(indexed, key=lambda each: -each[1].length):
        prefix = tuple(item.tokens[: -item.length - 1])
        routing = b"" if item.experts is None else item.experts[: len(prefix)].tobytes()
        by_prefix[prefix, routing].append((index, item))
    return [_Group(prefix, items) for (prefix, _), items in by_prefix.items()]


def _fill_rows(groups: Sequence[_Group], tokens_per_row: int, widest: int = 0) -> list[_Row]:
    """Put the groups into rows by first fit, largest first. Returns the rows with the widest first.

    A group that fits nowhere whole is split, and each part has its own copy of the prefix.
    """

    def width_for(group: _Group) -> int:
        wanted = min(group.length, PROMPTS_WIDE * len(group.prefix), widest)
        return row_width(max(group.least_width, wanted), tokens_per_row)

    rows: list[_Row] = []
    room = np.zeros(sum(len(group.items) for group in groups), int)  # No packing has more rows than items.
    for group in sorted(groups, key=lambda group: (width_for(group), group.length), reverse=True):
        remaining = group
        while remaining.items:
            # Try the first row that holds all of it, or else the row with the most room.
            free = room[: len(rows) + 1]
            holds_all = free >= remaining.length
            row = int(holds_all.argmax() if holds_all.any() else free.argmax())
            part, rest = remaining.split(int(room[row]))
            # If a part would be mostly a copy of the prefix, leave the gap for smaller groups and start a new row.
            if rest.items and part.length <= 2 * len(part.prefix):
                row = len(rows)
                rows.append(_Row(width_for(remaining), []))
                room[row] = rows[row].width
                part, rest = remaining.split(rows[row].width)
            rows[row].groups.append(part)
            room[row] -= part.length
            remaining = rest
    return sorted(rows, key=lambda row: -row.width)


def _narrowed(rows: list[_Row], count: int, widths: Iterable[int]) -> list[_Row]:
    """Pack the same items into at most `count` rows, of the first of `widths` that holds them."""
    groups = _group_by_prefix(indexed for row in rows for group in row.groups for indexed in group.items)
    for width in widths:
        if all(group.least_width <= width for group in groups):
            narrow = _fill_rows(groups, width)
            if len(narrow) <= count:
                return narrow
    return rows


def _by_work(rows: list[_Row], count: int) -> list[_Row]:
    """Order the rows so that the `count` of a micro-batch have similar work. Full rows have no room to trade it.

    The last micro-batch keeps its rows, which are the emptiest, so that it can be narrowed.
    """
    if count == 1:
        return rows
    last = (len(rows) - 1) // count * count
    return sorted(rows[:last], key=lambda row: (-row.width, -sum(group.pairs for group in row.groups))) + rows[last:]


def _spread(rows: list[_Row], count: int) -> list[list[_Group]]:
    """Spread the same groups by their tokens over `count` rows. If a row would overflow, they stay as they were."""
    spread: list[list[_Group]] = [[] for _ in range(count)]
    loads = np.zeros(count, int)
    groups = [group for row in rows for group in row.groups]
    for group in sorted(groups, key=lambda group: -group.length):
        emptiest = int(loads.argmin())
        spread[emptiest].append(group)
        loads[emptiest] += group.length
    return spread if loads.max() <= rows[0].width else [row.groups for row in rows]


def _balanced(rows: list[_Row], count: int) -> list[list[_Group]]:
    """Give `count` rows about the same work, at the same width. A response that leaves its group copies the prefix."""
    spread = _spread(rows, count)
    if count == 1:
        return spread
    groups = [(row, group) for row, in_row in enumerate(spread) for group in in_row]
    found = [(row, number, items) for number, (row, group) in enumerate(groups) for items in group.pieces()]
    piece_rows, numbers, piece_items = zip(*found, strict=True)
    prefixes = [group.prefix for _, group in groups]
    prefix_sizes = np.array([(len(prefix), _causal_pairs(len(prefix))) for prefix in prefixes])
    alone = [_Group(prefixes[number], items) for _, number, items in found]
    sizes = np.array([(group.length, group.pairs) for group in alone]) - prefix_sizes[list(numbers)]
    new_rows = even_rows(Pieces(np.array(piece_rows), sizes, np.array(numbers), prefix_sizes), count, rows[0].width)

    by_row: list[dict[int, _Group]] = [{} for _ in range(count)]
    for row, number, items in zip(new_rows, numbers, piece_items, strict=True):
        by_row[row].setdefault(number, _Group(prefixes[number], [])).items.extend(items)
    return [list(in_row.values()) for in_row in by_row]


def _padding(rows: int, width: int, columns: Iterable[str], routing: tuple[int, int] | None) -> Microbatch:
    """Make a micro-batch that holds only padding."""
    shape = rows, width
    return Microbatch(
        tokens=np.zeros(shape, np.int32),
        positions=np.zeros(shape, np.int32),
        ends=np.tile(np.arange(1, width + 1, dtype=np.int32), (rows, 1)),
        targets=np.zeros(shape, np.int32),
        columns={name: np.zeros(shape, np.float32) for name in columns},
        experts=np.full((*shape, *routing), -1, np.int16) if routing else None,
        parents=np.full(shape, -1, np.int32),
    )


def _write_tokens(batch: Microbatch, at: tuple[int, slice], item: Item, position: int, parent: int, end: int) -> None:
    """Fill the columns `at` with the item's tokens from `position` on. The first follows the column `parent`."""
    row, columns = at
    count = columns.stop - columns.start
    batch.tokens[at] = item.tokens[position : position + count]
    batch.positions[at] = np.arange(position, position + count)
    batch.ends[at] = end
    batch.parents[at] = np.arange(columns.start, columns.stop) - 1
    batch.parents[at][:1] = parent
    if batch.experts is not None and item.experts is not None:
        known = item.experts[position : position + count]
        batch.experts[row, columns.start : columns.start + len(known)] = known


def _write_row(batch: Microbatch, row: int, groups: Iterable[_Group]) -> Places:
    places: Places = {}
    column = 0
    for group in groups:
        prefix = len(group.prefix)
        _, any_item = group.items[0]
        _write_tokens(batch, (row, slice(column, column + prefix)), any_item, 0, parent=-1, end=column + group.length)
        column += prefix
        last_of_prefix = column - 1 if prefix else -1
        for index, item in group.items:
            at = row, slice(column, column + item.length)
            column += item.length
            _write_tokens(batch, at, item, prefix, parent=last_of_prefix, end=column)
            batch.targets[at] = item.tokens[prefix + 1 :]
            # A masked token's logprob is arbitrary, and must not reach the loss.
            for name, values in batch.columns.items():
                values[at] = np.where(item.columns["mask"], item.columns[name], 0)
            places[index] = at
    return places


def padded_set_size(tokens: int) -> int:
    """Return the size that sets of kept tokens have on the devices, if the largest has this many `tokens`."""
    return min(size for size in KEPT_SIZES if size >= tokens)


def _pack_sets(items: Sequence[Item], places: Places, shape: tuple[int, int], size: int) -> PackedSets:
    counts = np.zeros(shape, np.uint16)
    parts = []
    for index, at in sorted(places.items(), key=lambda place: (place[1][0], place[1][1].start)):
        if (kept := items[index].kept) is not None:
            counts[at] = kept.counts
            parts.append(kept)
    return PackedSets(counts, KeptTokens.joined(parts).ids, size)


def pack(
    items: Sequence[Item],
    rows_per_batch: int,
    tokens_per_row: int,
    columns: Iterable[str] = (),
    multiple: int = 1,
    widest: int = 0,
    routing: tuple[int, int] | None = None,
) -> Iterator[tuple[Microbatch, Places]]:
    """Yield micro-batches that hold the items with these of their `columns`, and where in them each response lies.

    Every row's width is divisible by `multiple`, as `tokens_per_row` must be. A row is wider than `widest` only if a
    single sample needs that. For a model with experts, `routing` is its number of layers and of experts per token.
    """
    largest_set = max((item.kept.counts.max() for item in items if item.kept is not None), default=0)
    all_rows = _fill_rows(_group_by_prefix(enumerate(items)), tokens_per_row, widest)
    all_rows = _by_work(all_rows, rows_per_batch)
    for first in range(0, len(all_rows), rows_per_batch):
        rows = all_rows[first : first + rows_per_batch]
        if first + rows_per_batch >= len(all_rows):
            rows = _narrowed(rows, rows_per_batch, _narrow_widths(tokens_per_row, multiple))
        batch = _padding(rows_per_batch, rows[0].width, columns, routing)
        places: Places = {}
        for row, groups in enumerate(_balanced(rows, rows_per_batch)):
            places |= _write_row(batch, row, groups)
        if largest_set:
            batch = batch._replace(kept=_pack_sets(items, places, batch.targets.shape, padded_set_size(largest_set)))
        yield batch, places
