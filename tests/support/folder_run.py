"""Writes made-up versions to a sync folder, and checks what is pulled from it."""

import uuid

import fsspec

from bridge.sync.publisher import FolderPublisher
from bridge.versions import Version
from tests.support.states import nudged, random_state, state

MODEL = "actor/huggingface"
CONFIG = {"model_type": "any"}
FILES = {"tokenizer.json": b"{}", "additional_chat_templates/tools.jinja": b"tools"}


def bits(weights):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in weights.items()}


class Run:
    """Stands for a trainer that writes to a folder. It remembers what each version was."""

    def __init__(self, url, whole_every=4, keep=2, weights=None, config=CONFIG, files=FILES, **options):
        self.url = str(url)
        self.fs, self.root = fsspec.url_to_fs(self.url)
        self.weights = weights or random_state(0, size=2**13)["weights"]
        self.published = {}
        self._arguments = {"keep": keep, "config": config, "files": files, "whole_every": whole_every, **options}
        self.restart()

    def restart(self, **changes):
        self.lineage = uuid.uuid4().hex
        self.publisher = FolderPublisher(self.url, **self._arguments | changes)

    def publish(self, *numbers, share=0.01):
        for number in numbers:
            self.weights = nudged(state(len(self.published), **self.weights), share)["weights"]
            self.published[Version(self.lineage, number)] = self.weights
            self.publisher.publish(Version(self.lineage, number), self.weights)
            self.publisher.wait()

    def path(self, number, name):
        return f"{self.root}/global_step_{number}/{MODEL}/{name}"

    def having(self, name):
        numbers = sorted({version.number for version in self.published})
        return [number for number in numbers if self.fs.exists(self.path(number, name))]

    def number_of(self, pulled):
        """Return the number of a pulled version, after checking that its weights are those published under it."""
        assert bits(pulled.weights) == bits(self.published[pulled.version])
        return pulled.version.number
