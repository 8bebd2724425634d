"""The one copy of the weights in a server's host memory. Pulls patch it, and all of vLLM's workers map it."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from bridge.huggingface import FLOAT_DTYPES
from bridge.manifest import Layout


class HostCopy:
    """A safetensors file in anonymous memory: unlike /dev/shm it has no quota, and it cannot outlive the process."""

    def __init__(self, layout: Layout, read: Callable[[str], np.ndarray]) -> None:
        codes, header, size = {dtype: code for code, dtype in FLOAT_DTYPES.items()}, {}, 0
        # Wider dtypes first, so that every tensor is aligned.
        for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
            span = [size, size := size + math.prod(shape) * dtype.itemsize]
            header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        prefix = len(text).to_bytes(8, "little") + text

        descriptor = os.memfd_create("tandem-weights")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, len(prefix) + size)
        memory = mmap.mmap(descriptor, 0)
        memory.write(prefix)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.weights: dict[str, np.ndarray] = {}
        offset = len(prefix)
        for name in header:
            dtype, shape = layout[name]
            self.weights[name] = array = np.ndarray(shape, dtype, memory, offset)
            array[...] = read(name)
            offset += array.nbytes

    def holds(self, weights: Mapping[str, np.ndarray]) -> bool:
        """Whether these are its very arrays, as after a pull in place."""
        return weights.keys() == self.weights.keys() and all(weights[name] is self.weights[name] for name in weights)
