"""Drafts a mapping file from the names and shapes of a checkpoint's arrays.

A value is filled in only if it is the one possibility. Any other is left open, and a mapping with an open value is
refused, so a draft cannot turn a guess into a wrong model.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import permutations, product, takewhile
from typing import NamedTuple

from bridge.convert.mapping import OPEN
from bridge.convert.placement import STACKS, Axes, Target, axes_text, names_in, shape_of
from bridge.convert.saved_arrays import SavedArrays
from bridge.models.names import Shape

HEADER = f"""\
# A draft of a mapping. Replace each "{OPEN}" with what the model's code does, check the rest, and give it as --mapping.

# "halves" if RoPE pairs feature i of a head with i + n/2, as rotate_half does. "pairs" if it pairs 2i with 2i + 1.
rope = "{OPEN}"
# "w" if an RMS norm multiplies by its weight. "1 + w" if it adds one to the weight first.
norm_scale = "{OPEN}"
"""
MIN_ARRAYS = 8  # No model has fewer.
_AFTER = "post after out output"
# For each of the trainer's modules: the words that suggest it in an array's name, and the words that rule it out.
WORDS = {
    "embedding": ("embed embedding embeddings embedder emb wte", ""),
    "head": ("head logits unembed unembedding output out", ""),
    "final_norm": ("final f", ""),
    "attention_norm": ("attn attention input", _AFTER),
    "mlp_norm": ("mlp ffn ffw feedforward", _AFTER),
    "query": ("q wq query", ""),
    "key": ("k wk key", ""),
    "value": ("v wv value", ""),
    "output": ("o wo out output", ""),
    "query_norm": ("q query", ""),
    "key_norm": ("k key", ""),
    "gate": ("gate", ""),
    "up": ("up", ""),
    "down": ("down o wo out output", ""),
    "router": ("router gate", ""),
}


class Candidate(NamedTuple):
    """The arrays that one pattern names, all of one shape."""

    pattern: str
    shape: Shape
    arrays: frozenset[str]

    def __str__(self) -> str:
        return f"{_quoted(self.pattern)} {list(self.shape)}"


# The candidates whose shape suits a target, each with the axes that would give it that shape.
Fits = dict[Candidate, list[Axes]]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _patterns(name: str) -> Iterator[str]:
    """Yield `name` with each of its numbers in turn taken for the layer's, and then with none taken for it."""
    name = re.sub(r"(?i)(experts?[._]?)\d+", r"\1{expert}", name)
    for number in re.finditer(r"\d+", name):
        yield name[: number.start()] + "{layer}" + name[number.end() :]
    yield name


def _arrangements(target: Target, pattern: str, shape: Shape) -> list[Axes]:
    """List the orders of `target`'s axes that give `shape`. Joined axes may also be apart."""
    stacks = [(stack,) for stack in target.stacks if STACKS[stack] not in pattern]
    joined_or_apart = [dict.fromkeys([(axis,), tuple((name,) for name in axis)]) for axis in target.axes]
    distinct: dict[tuple[str, ...], Axes] = {}
    for choice in product(*joined_or_apart):
        for axes in permutations([*stacks, *(axis for group in choice for axis in group)]):
            if shape_of(axes, target.sizes) == shape:
                # Where an axis of size one lies changes nothing.
                distinct.setdefault(tuple(name for name in names_in(axes) if target.sizes[name] > 1), axes)
    return list(distinct.values())


def _candidates(shapes: Mapping[str, Shape], targets: list[Target]) -> list[Candidate]:
    """Group the arrays by layer and by expert, under the first pattern that names exactly the arrays of a target."""
    groups = defaultdict(set)
    for name, shape in shapes.items():
        for pattern in _patterns(name):
            groups[pattern, shape].add(name)

    @cache
    def fitting(pattern: str, shape: Shape) -> Candidate | None:
        candidate = Candidate(pattern, shape, frozenset(groups[pattern, shape]))
        return candidate if any(_axes_for(target, candidate) for target in targets) else None

    candidates = []
    for name, shape in shapes.items():
        readings = [fitting(pattern, shape) for pattern in _patterns(name)]
        candidates += [candidate for candidate in readings if candidate][:1]
    return list(dict.fromkeys(candidates))


def _axes_for(target: Target, candidate: Candidate) -> list[Axes]:
    """List the axes with which `candidate` could hold `target`'s tensors. There are none if it cannot."""
    if "bias" in _words(candidate.pattern) and not target.parameter.name.endswith(".bias"):
        return []
    arrangements = _arrangements(target, candidate.pattern, candidate.shape)
    if not arrangements:
        return []
    needed = {target.array_name(candidate.pattern, index) for index in target.parameter.tensors.values()}
    return arrangements if needed == candidate.arrays else []


def _suggests(pattern: str, target: Target) -> bool:
    """Whether an array's name suggests that it holds `target`."""
    *parents, module, kind = target.parameter.name.split(".")
    words = _words(pattern)
    if (kind == "bias") != bool(words & {"bias", "b"}) or ("shared" in parents) != ("shared" in words):
        return False
    huggingface_module = target.pattern.split(".")[-2]
    if huggingface_module.endswith("layernorm") and huggingface_module in pattern.split("."):
        return True
    suggesting, ruling_out = WORDS.get(module, ("", ""))
    return not words.isdisjoint(suggesting.split()) and words.isdisjoint(ruling_out.split())


def _sole_matches(options: Mapping[str, list[Candidate]]) -> dict[str, Candidate]:
    """Return the targets that have one option, which no other target has."""
    everything = [candidate for candidates in options.values() for candidate in candidates]
    return {key: found[0] for key, found in options.items() if len(found) == 1 and everything.count(found[0]) == 1}


def _narrow(targets: list[Target], fits: Mapping[str, Fits]) -> dict[str, Fits]:
    """Settle the targets that names single out, and take their arrays from the other targets' options."""
    named = {
        target.key: [candidate for candidate in fits[target.key] if _suggests(candidate.pattern, target)]
        for target in targets
    }
    settled = _sole_matches(named)
    narrowed = {}
    for key, options in fits.items():
        kept = [settled[key]] if key in settled else [option for option in options if option not in settled.values()]
        narrowed[key] = {candidate: options[candidate] for candidate in kept}
    return narrowed


def _rule(target: Target, fits: Fits, settled: Candidate | None) -> str:
    """Write a target's rule, after comments that list the possibilities for whatever it leaves open."""
    choices = list(dict.fromkeys(axes_text(axes) for arrangements in fits.values() for axes in arrangements))
    lines = []
    if not fits:
        sizes = ", ".join(f"{name} = {size}" for name, size in target.sizes.items())
        lines.append(f'# No array fits. HuggingFace has the axes "{axes_text(target.axes)}", and {sizes}.')
    elif not settled:
        lines.append(f"# from: {' or '.join(map(str, fits))}")
    if len(choices) > 1:
        lines.append(f"# axes: {' or '.join(map(_quoted, choices))}")
    array = settled.pattern if settled else OPEN
    axes = choices[0] if len(choices) == 1 else OPEN
    lines.append(f"{_quoted(target.pattern)} = {{ from = {_quoted(array)}, axes = {_quoted(axes)} }}")
    return "\n".join(lines)


def _copies(shapes: Mapping[str, Shape]) -> list[str]:
    """Return the top-level keys that hold equal copies of the largest branch. Numbered keys are layers, not copies."""
    branches = defaultdict(set)
    for name, shape in shapes.items():
        key, _, rest = name.partition(".")
        branches[key].add((rest, shape))
    largest = max(branches.values(), key=len, default=set())
    copies = [key for key, branch in branches.items() if branch == largest]
    are_models = len(largest) >= MIN_ARRAYS and not any(key[-1:].isdigit() for key in copies)
    return copies if are_models else []


def _unwrapped(shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Shape]]:
    """Return the keys that all the names start with, and the shapes by the names without those keys."""
    keys_by_depth = zip(*(name.split(".")[:-1] for name in shapes), strict=False)
    shared = takewhile(lambda keys: len(set(keys)) == 1, keys_by_depth)
    wrapper = "".join(f"{keys[0]}." for keys in shared)
    return wrapper, {name.removeprefix(wrapper): shape for name, shape in shapes.items()}


def draft_mapping(saved: SavedArrays, targets: list[Target]) -> str:
    """Return the text of a mapping file for `saved`, with "?" wherever there is more than one possibility."""
    wrapper, shapes = _unwrapped({name: shape for name, shape in saved.shapes.items() if shape})
    saved.check_one_copy([wrapper + key for key in _copies(shapes)])
    candidates = _candidates(shapes, targets)
    fits = {
        target.key: {candidate: axes for candidate in candidates if (axes := _axes_for(target, candidate))}
        for target in targets
    }
    fits = _narrow(targets, fits)
    settled = _sole_matches({key: list(options) for key, options in fits.items()})

    offered = {name for options in fits.values() for candidate in options for name in candidate.arrays}
    left_over = [f"#   {_quoted(name)} {list(shape)}" for name, shape in shapes.items() if name not in offered]
    lines = [HEADER]
    if left_over:
        lines += ["# These arrays fit no tensor. Map each, or add it to `ignore` if the model does not use it."]
        lines += [*left_over, "ignore = []", ""]
    rules: dict[str, str] = {}
    for target in targets:  # Where a tensor's shape differs between layers, the rule for its first shape serves all.
        rules.setdefault(target.pattern, _rule(target, fits[target.key], settled.get(target.key)))
    return "\n".join([*lines, "[tensors]", *rules.values()])
