"""Real trainers, and servers that are real but for their engine. `python -m tests.chaos` has real vLLM."""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from bridge.checkpoint.format import Checkpoint, saved_steps
from tandem.commands.status import ask
from tests import chaos
from tests.support import light_server
from tests.support.local_runs import server_name
from tests.support.processes import TANDEM, Command, free_address, read_lines, write_project
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow

# These restart the trainer. `test_resume.py`, `test_reward_workers.py` and `test_lost_work.py` each test some alone.
TESTED_ALONE = ("kill_trainer", "hang_reward", "raise_in_hook", "damage_checkpoint")
JUDGED = """
async def judged(args, sample):
    prompt = args.tokenizers["judge"].encode(sample.response + " a")
    return (await args.servers.generate(prompt, {"max_new_tokens": 1, "top_p": 0.5}, model="judge")).tokens[0] / 42
"""
FLEET = """
[server]
python = "./light-python"
[server.groups.shared]
colocate = true
[server.groups.own]
tensor_parallel_size = 2
[models.judge]
path = "{judge}"
python = "./light-python"
"""
FILLS_THE_DISK = """
import os, shutil
def log(step, args, samples, metrics, seconds):
    if step == 4:
        while not os.path.isdir("disk/run/checkpoints/2"):
            pass
        with open("disk/filler", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage("disk").free - 2**17)
"""


@pytest.mark.parametrize("left_out", [TESTED_ALONE, repeat(())], ids=["some faults", "every fault"])
def test_a_short_chaos_run_has_every_step_and_prompt_once(tiny, tmp_path, left_out):
    chaos.endure(tmp_path, tiny("qwen3"), 0, seed=0, real=False, outbound=[0], left_out=left_out)


def process_of(command, name):
    [found] = [child for child in command.process.children() if server_name(child) == name]
    return found


def test_colocated_and_separate_servers_are_restarted_and_are_seen_in_the_status(tiny, tmp_path):
    config, address, scraped = write_project(tmp_path, tiny("qwen3")), free_address(), free_address()
    config.write_text(config.read_text() + FLEET.format(judge=tiny()))
    (tmp_path / "judged.py").write_text(JUDGED)
    light_server.write_program(tmp_path)
    flags = ["--weights.listen", address, "--metrics.prometheus", scraped, "--rollout.server-timeout", 1]
    flags += ["--rollout.custom-rm-path", "judged.py:judged", "--trainer.steps", 100_000, "--rollout.max-staleness", 1]

    def goes_on():
        step = ask(address).step
        command.wait_for(f"step {step + 3}/")

    with Command(tmp_path / "log", "run", "config.toml", *flags) as command:
        command.wait_for("step 2/")
        (tmp_path / "broken").touch()
        process_of(command, "shared-0").kill()
        command.wait_for("shared-0 ended with status 1, and starts again in 2 s")
        assert "share the trainer's devices" in ask(address).waiting_for
        (tmp_path / "broken").unlink()
        goes_on()
        process_of(command, "own-0").send_signal(signal.SIGSTOP)
        goes_on()
        command.wait_for("own-0 was frozen, and starts again")
        chaos.until(lambda: sum(s.tokens > 0 and not s.problem for s in ask(address).servers) == 3, "all to work")
        shown = subprocess.check_output([TANDEM, "status", address], text=True)
        listed = json.loads(subprocess.check_output([TANDEM, "status", address, "--json"]))
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{scraped}/metrics").read()
        process_of(command, "shared-0").kill()  # So the stop comes between taking a batch and training on it.
        chaos.until(lambda: command.output.count("shared-0 ended with status -9") == 2, "the second death")
        chaos.until(lambda: "share the trainer's devices" in ask(address).waiting_for, "the trainer to wait")
        command.process.terminate()
        command.finish(status=143)
        assert command.survivors() == []

    saved = Checkpoint(f"{tmp_path}/run/checkpoints/{max(saved_steps(tmp_path / 'run' / 'checkpoints'))}").info
    assert saved.experience["position"]["step"] == saved.step

    assert re.search(r"Step \d+ of 100000\. Version \d+ is published\.\nWaiting for the .*\.\nThe last step: ", shown)
    assert re.search(r"own-0 +policy +\d+ +[012] ", shown)
    assert {(each["name"], each["role"]) for each in listed["servers"]} >= {("shared-0", ""), ("judge-0", "judge")}
    values = {each.name: each.samples[0].value for each in text_string_to_metric_families(page.decode())}
    metrics = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert 0 < values["tandem_reward"] == metrics[int(values["tandem_step"])]["reward"]
    for line in metrics[1:]:
        parts = sum(line[f"{part}_seconds"] for part in ("wait", "train", "publish", "eval", "save"))
        assert 0 < parts <= line["step_seconds"]
        assert line["errors"] == 0
    spans = [span for line in read_lines(tmp_path / "run" / "timeline.jsonl") for span in line["spans"]]
    assert {who for who, *_ in spans} == {"trainer", "shared-0", "own-0", "judge-0"}
    assert time.time() - 600 < min(start for *_, start, _ in spans) < max(end for *_, end in spans) < time.time()
    samples, gaps = read_lines(tmp_path / "run" / "rollouts" / "2.jsonl"), np.load(tmp_path / "run" / "gaps" / "2.npz")
    assert gaps["length"].tolist() == [samples[line]["response_length"] for line in gaps["line"]]
    assert gaps["gap"].mean() == pytest.approx(metrics[2]["logprob_gap"], rel=1e-4)


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint_whole(tiny, tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=64m tmpfs disk"
    if sys.platform != "linux" or subprocess.run([*private, mount], cwd=tmp_path, check=False).returncode:
        pytest.skip("This user may not mount a disk of its own.")
    write_project(tmp_path, tiny())
    (tmp_path / "fill.py").write_text(FILLS_THE_DISK)
    flags = "--run-dir disk/run --trainer.save-every 2 --trainer.keep-checkpoints 1"
    flags += f" --server.python {light_server.write_program(tmp_path)}"
    flags += " --rollout.custom-rollout-log-function-path fill.py:log"
    script = f"{mount}; {TANDEM} run config.toml {flags}; status=$?; cp -r disk/run run; exit $status"
    with Command(tmp_path / "log", *private[1:], script, program=private[0]) as command:
        output = command.finish(status=2)
    assert "No space left on device" in output.splitlines()[-1]
    assert saved_steps(tmp_path / "run" / "checkpoints") == [2]
    assert Checkpoint(str(tmp_path / "run" / "checkpoints" / "2")).info.step == 2
    with Command(
        tmp_path / "log", "run", "config.toml", "--trainer.steps", 5, "--server.python", "light-python"
    ) as command:
        assert "Resuming from step 2" in command.finish()
    assert [line["step"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")] == list(range(6))
