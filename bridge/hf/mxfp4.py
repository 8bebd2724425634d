"""Reads the MXFP4 experts of gpt-oss as bfloat16, which holds each of their values exactly.

A tensor `X` of [experts, inputs, outputs] is stored as two tensors of bytes. `X_blocks` is
[experts, outputs, inputs / 32, 16], with two 4-bit values in each byte. `X_scales` is [experts, outputs, inputs / 32],
with the exponent that the 32 values of each block share. Tandem never writes this format.
"""

import re
from collections.abc import Callable, Collection
from functools import cache

import ml_dtypes
import numpy as np

from bridge.errors import UserError
from bridge.models.names import Shape

BLOCKS = "_blocks"
SCALES = "_scales"
BLOCK_SIZE = 32
BYTES_PER_VALUE = (BLOCK_SIZE // 2 + 1) / BLOCK_SIZE
# Transposing this many outputs at a time stays within the processor's cache, which makes unpacking five times as fast.
OUTPUTS_AT_ONCE = 128
_BLOCKS_OF_EXPERTS = re.compile(rf"(.+\.experts\.(?:gate_up|down)_proj){BLOCKS}")

# A function that reads a slice of a stored tensor of bytes.
ReadBytes = Callable[[tuple[slice, ...]], np.ndarray]


def packed_names(stored: Collection[str]) -> list[str]:
    """Return the names of the tensors whose blocks and scales are both among the `stored` names."""
    matches = filter(None, map(_BLOCKS_OF_EXPERTS.fullmatch, stored))
    return [match[1] for match in matches if match[1] + SCALES in stored]


def unpacked_shape(name: str, blocks: Shape, scales: Shape, dtypes: Collection[str]) -> Shape:
    """Return the shape of the tensor `name`, given those of its blocks and scales, and their safetensors dtypes."""
    if set(dtypes) != {"U8"} or len(scales) != 3 or blocks != (*scales, BLOCK_SIZE // 2):
        raise UserError(
            f"{name} is not valid MXFP4: its blocks are {list(blocks)} and its scales are {list(scales)}, "
            f"in {' and '.join(dtypes)}."
        )
    experts, outputs, blocks_per_output = scales
    return experts, blocks_per_output * BLOCK_SIZE, outputs


@cache
def _value_pairs() -> np.ndarray:
    """Return a table from `256 * scale + byte` to the byte's two values in bfloat16, which fill one 32-bit word."""
    codes = np.arange(256, dtype=np.uint8)
    pairs = np.stack([codes & 15, codes >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    scales = codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with np.errstate(over="ignore"):
        values = scales[:, None, None] * pairs
    return values.astype(ml_dtypes.bfloat16).view(np.uint32).reshape(-1)


def unpack(read_blocks: ReadBytes, read_scales: ReadBytes, shape: Shape, index: tuple[slice, ...] = ()) -> np.ndarray:
    """Return the tensor of `shape`, or the slice `index` of it. Only the blocks that the slice touches are read."""
    of_experts, of_inputs, of_outputs = index + (slice(None),) * (len(shape) - len(index))
    experts, inputs, outputs = range(shape[0])[of_experts], range(shape[1])[of_inputs], range(shape[2])[of_outputs]
    of_blocks = slice(inputs.start // BLOCK_SIZE, -(-inputs.stop // BLOCK_SIZE))
    skipped = of_blocks.start * BLOCK_SIZE
    within_blocks = slice(inputs.start - skipped, inputs.stop - skipped, inputs.step)

    bits = np.empty((len(experts), len(inputs), len(outputs)), np.uint16)  # NumPy copies bfloat16 slowly.
    for place, expert in enumerate(experts):
        part = slice(expert, expert + 1), of_outputs, of_blocks
        keys = 256 * read_scales(part)[0, ..., None].astype(np.uint16) + read_blocks(part)[0]
        for first in range(0, len(outputs), OUTPUTS_AT_ONCE):
            some = slice(first, first + OUTPUTS_AT_ONCE)
            values = _value_pairs().take(keys[some]).view(np.uint16)
            bits[place, :, some] = values.reshape(len(values), -1)[:, within_blocks].T
    return bits.view(ml_dtypes.bfloat16)
