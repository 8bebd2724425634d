"""The size of a run's records, damage to them, and the settings that they keep."""

import json
import threading
import tomllib
import tracemalloc

import numpy as np
import pytest

from bridge.errors import UserError
from rollout import Sample
from rollout.episodes.validation import Limits
from rollout.scheduling.cursor import DataCursor
from rollout.scheduling.replay import ReplaySource, read_samples
from tandem.config import RunConfig
from tandem.records.rollout_writer import RolloutWriter
from tandem.records.run_folder import RunFolder
from tests.support.processes import read_lines


def make_step(groups=5, **fields):
    """Groups of two samples, each of a little over 10,000 bytes."""
    fields = {"tokens": [1, 2, 3, 4, 5], "response_length": 2, "response": "x" * 10_000, "status": "truncated"} | fields
    return [Sample(index=n, group_index=n // 2, reward=n / 2, **fields) for n in range(2 * groups)]


def write(folder, megabytes, *steps):
    writer = RolloutWriter(RunFolder(folder), megabytes)
    for step, samples in enumerate(steps, 1):
        writer.write_samples(step, samples)
        writer.write_gaps(step, {line: np.ones(2) for line in range(len(samples))})
    writer.flush()


def test_groups_past_the_limit_keep_only_rewards_statuses_and_lengths(tmp_path, caplog):
    write(tmp_path, 0.03, make_step(2), make_step(), make_step())
    assert read_samples(tmp_path / "rollouts" / "1.jsonl") == make_step(2)
    lines = read_lines(tmp_path / "rollouts" / "2.jsonl")
    assert [Sample.from_dict(line) for line in lines[:4]] == make_step()[:4]
    kept = [
        [s[name] for name in ("summarised", "reward", "status", "prompt_length", "response_length")] for s in lines[4:]
    ]
    assert kept == [[True, n / 2, "truncated", 3, 2] for n in range(4, 10)]
    assert (tmp_path / "rollouts" / "2.jsonl").stat().st_size < 45_000
    assert np.load(tmp_path / "gaps" / "2.npz")["line"].tolist() == [0, 1, 2, 3]
    [warning] = caplog.messages
    assert warning.startswith("Step 2 is over metrics.rollout_megabytes = 0.03. Of its 10 samples, rollouts/ keeps 4")
    with pytest.raises(ValueError, match="summarised"):  # As in a release that knows no summaries.
        Sample.from_dict(lines[-1])


def test_a_limit_of_zero_keeps_everything_and_holds_little_of_it_in_memory(tmp_path):
    samples = make_step(50, rollout_routed_experts=np.zeros((1000, 12, 8), np.uint8))
    tracemalloc.start()
    try:
        write(tmp_path, 0, samples)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "rollouts" / "1.jsonl").stat().st_size / 5
    assert read_samples(tmp_path / "rollouts" / "1.jsonl") == samples


def test_the_trainer_goes_on_while_a_step_is_written(tmp_path):
    released = threading.Event()

    class Slow:
        def __str__(self):
            return "released" if released.wait(60) else "never released"

    writer = RolloutWriter(RunFolder(tmp_path), 32)
    writer.write_samples(1, [Sample(label=Slow())])
    assert not (tmp_path / "rollouts" / "1.jsonl").exists()
    released.set()
    writer.flush()
    assert read_lines(tmp_path / "rollouts" / "1.jsonl")[0]["label"] == "released"


def test_replay_refuses_a_cut_step_before_it_starts_and_names_the_setting(tmp_path):
    write(tmp_path, 0.03, make_step(2), make_step())
    folder, limits, message = tmp_path / "rollouts", Limits(64, 512), r"2\.jsonl .* metrics\.rollout_megabytes = 0"
    with pytest.raises(UserError, match=message):
        ReplaySource(folder, limits, None).resumed(DataCursor())
    with pytest.raises(UserError, match=message):
        read_samples(folder / "2.jsonl", limits)
    assert ReplaySource(folder, limits, 1).resumed(DataCursor()).take(1, print).samples == make_step(2)


@pytest.mark.parametrize("name", ["metrics.jsonl", "timeline.jsonl"])
@pytest.mark.parametrize(
    "damage", [b'{"step": 1, "lo', b"\xff\0\0", b"[1]", b"{}", b'{"step": "1"}', b'{"step": null}']
)
def test_a_damaged_line_is_set_aside_with_one_warning(tmp_path, caplog, name, damage):
    (tmp_path / name).write_bytes(b'{"step": 0}\n' + damage + b'\n{"step": 2}\n{"step": 3}\n')
    for _ in range(2):
        RunFolder(tmp_path).rewind(2)
    assert read_lines(tmp_path / name) == [{"step": 0}, {"step": 2}]
    assert (tmp_path / "abandoned" / "1" / name).read_bytes() == damage + b'\n{"step": 3}\n'
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert f"{tmp_path / name} is damaged at line 2" in warning


def config(**changes):
    return RunConfig(**{"run_dir": "/run", "model": {"path": "m"}} | changes)


def test_every_earlier_value_of_a_setting_stays_on_record(tmp_path):
    run = RunFolder(tmp_path)
    for step, settings in enumerate([{}, {"seed": 1, "rollout": {"rm_type": "f1"}}, {"seed": 2}, {"seed": 2}], 1):
        run.write_config(config(**settings))
        run.append_metrics({"step": 10 * step})
    assert [(line["step"], line["before"], line["after"]) for line in read_lines(tmp_path / "changes.jsonl")] == [
        (10, {"seed": 0, "rollout.rm_type": None}, {"seed": 1, "rollout.rm_type": "f1"}),
        (20, {"seed": 1, "rollout.rm_type": "f1"}, {"seed": 2, "rollout.rm_type": None}),
    ]


def test_a_damaged_config_blocks_no_resume_but_cannot_vouch_for_a_restart(tmp_path, caplog):
    run = RunFolder(tmp_path)
    run.append_metrics({"step": 3})
    (tmp_path / "config.toml").write_bytes(b"seed = \xff")
    with pytest.raises(UserError, match=r"config\.toml is missing or damaged"):
        run.check_continuation(config(), 0)
    run.check_continuation(config(), 3)
    run.write_config(config())
    assert "config.toml is damaged" in caplog.text
    assert (tmp_path / "config.toml.damaged").read_bytes() == b"seed = \xff"


def test_a_restart_may_have_another_mesh(tmp_path, caplog):
    run = RunFolder(tmp_path)
    run.write_config(config(trainer={"mesh": {"expert": 1}}))  # This is what 0c27ef7 saved by default.
    run.append_metrics({"step": 3})
    run.check_continuation(config(), 0)
    run.check_continuation(config(), 3)
    assert "trainer.mesh" not in caplog.text


def test_a_restart_may_have_new_addresses(tmp_path, caplog):
    run = RunFolder(tmp_path)
    run.write_config(config(trainer={"hosts": {"count": 2, "coordinator": "127.0.0.1:1"}}))
    run.append_metrics({"step": 3})
    run.check_continuation(config(trainer={"hosts": {"count": 2, "coordinator": "127.0.0.1:2"}}), 0)
    assert "starts again from step 0" in caplog.text


def test_no_secret_reaches_the_folder_or_a_message_and_an_earlier_releases_are_removed(tmp_path, caplog):
    def with_secret(secret, host):
        return config(
            rollout={"rm_url": f"https://me:{secret}@{host}/score", "plugin_options": {"judge": {"api_key": secret}}},
            buffer={"url": f"postgresql://me:{secret}@{host}/runs"},
            server={"engine_args": {"hf_token": secret}, "groups": {"a": {"engine_args": {"hf_token": secret}}}},
            models={"judge": {"path": "m", "url": f"http://{host}/v1?key={secret}"}},
        )

    run = RunFolder(tmp_path)
    (tmp_path / "config.toml").write_text('run_dir = "/run"\n[rollout]\nrm_url = "https://me:hunter1@one/score"\n')
    run.append_metrics({"step": 3})
    with pytest.raises(UserError, match="rm_url") as caught:
        run.check_continuation(with_secret("hunter2", "two"), 0)
    run.rewind(2)
    for settings in (with_secret("hunter2", "two"), with_secret("hunter3", "three")):
        run.check_continuation(settings, 2)
        run.write_config(settings)
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert "hunter" not in json.dumps([written, caplog.text, str(caught.value)])
    assert (
        tomllib.loads((tmp_path / "config.toml").read_text())["buffer"]["url"] == "postgresql://me:REDACTED@three/runs"
    )
    assert read_lines(tmp_path / "changes.jsonl")[0]["before"]["rollout.rm_url"] == "https://me:REDACTED@one/score"
