"""Real vLLM, started without MODEL and before its trainer, serves a run that learns."""

import json
import re

import pytest

from tests.support.processes import Command, assert_learnt, free_address, write_project


@pytest.mark.matrix
@pytest.mark.parametrize(
    "flags",
    [["--rollout.top-p", 0.95], ["--lora.rank", 8, "--lora.alpha", 16, "--trainer.learning-rate", 1e-2]],
    ids=["whole", "lora"],
)
def test_a_run_learns_on_a_server_that_was_given_only_the_trainers_address(tiny, tmp_path, flags):
    config, address = write_project(tmp_path, tiny("qwen3")), free_address()
    own = ["--cache-dir", tmp_path / "cache", "--engine-args", json.dumps({"kv_cache_memory_bytes": 2**26})]
    with Command(tmp_path / "server.log", "serve", "--weights", address, *own) as server:
        server.wait_for("Waiting for the source.")
        run = ["train", config, "--weights.listen", address, "--weights.dtype", "float32", *flags]
        with Command(tmp_path / "train.log", *run) as trainer:
            trainer.wait_for("To add a server")
            server.wait_for("Taking work")
            assert re.search(f"run: .*tandem serve --weights {address}\n", trainer.finish())
        server.process.terminate()
        server.finish()
    assert_learnt(tmp_path / "run")
    assert not list((tmp_path / "cache").glob("private-*"))
