"""Times a whole step of the quick start on a CPU, and of TRL's GRPOTrainer with the same settings and prompts."""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
import tomllib
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

from tandem.environment import NO_TELEMETRY

EXAMPLE = Path(__file__).parents[1] / "examples" / "stock"
CONFIG = tomllib.loads((EXAMPLE / "config.toml").read_text())


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def tandem(steps: int, run: Path) -> tuple[list[dict], list[dict]]:
    """Run Tandem, and return its metrics and tasks. One extra step, which has the final evaluation, is left out."""
    flags = {"run-dir": run, "trainer.steps": steps + 1, "eval.max_rows": 1, "weights.listen": "127.0.0.1:0"}
    flags["trainer.save_every"] = steps + 1  # TRL saves no checkpoint either.
    command = [sys.executable, "-m", "tandem", "run", EXAMPLE / "config.toml"]
    subprocess.run([*command, *(f"--{name}={value}" for name, value in flags.items())], check=True)
    samples = [sample for step in range(1, steps + 1) for sample in lines(run / "rollouts" / f"{step}.jsonl")]
    return lines(run / "metrics.jsonl")[1:-1], list({sample["group_index"]: sample for sample in samples}.values())


def trl(steps: int, tasks: list[dict], folder: Path) -> list[float]:
    import datasets
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    grade, rollout, times = runpy.run_path(EXAMPLE / "reward.py")["first_number"], CONFIG["rollout"], []

    def reward(completions, label, **_):
        pairs = zip(completions, label, strict=True)
        return [float(grade(None, SimpleNamespace(response=said["content"], label=truth))) for [said], truth in pairs]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.monotonic())

    settings = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,  # It is on by default, and slower.
        max_steps=steps,
        shuffle_dataset=False,
        per_device_train_batch_size=rollout["prompts_per_step"] * rollout["n_samples_per_prompt"],
        num_generations=rollout["n_samples_per_prompt"],
        max_completion_length=rollout["max_new_tokens"],
        temperature=rollout["temperature"],
        learning_rate=CONFIG["trainer"]["learning_rate"],
        lr_scheduler_type="constant",
        loss_type="grpo",
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": [{"role": "user", "content": task["prompt"]}], "label": task["label"]} for task in tasks]
    data = datasets.Dataset.from_list(rows)
    GRPOTrainer(CONFIG["model"]["path"], reward, settings, train_dataset=data, callbacks=[Clock()]).train()
    return [later - earlier for earlier, later in pairwise(times)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps",
        type=int,
        default=CONFIG["trainer"]["steps"],
        help="steps to run; the first is not timed, for Tandem or for TRL",
    )
    parser.add_argument("--trl-steps", type=int, help="fewer steps for TRL, whose steps all take about as long")
    flags = parser.parse_args()
    steps = flags.steps
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as folder:
        metrics, tasks = tandem(steps, Path(folder, "tandem"))
        ours = [line["step_seconds"] for line in metrics[1:]]
        theirs = trl(flags.trl_steps or steps, tasks, Path(folder, "trl"))
    for name, times in (("Tandem", ours), ("TRL", theirs)):
        print(f"{name}: {fmean(times):.2f} s a step, from", *(f"{seconds:.1f}" for seconds in times))
    parts = {part: fmean(line[f"{part}_seconds"] for line in metrics[1:]) for part in ("wait", "train", "publish")}
    print("Of Tandem's:", *(f"{seconds:.2f} s to {part}" for part, seconds in parts.items()))
    print(f"{fmean(line['no_signal'] for line in metrics[1:]):.0%} of Tandem's groups had no advantage.")
    print(f"Tandem is {fmean(theirs) / fmean(ours):.2f} times as fast.")
