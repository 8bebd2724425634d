"""Times the training step on one device, compared with transformers on the same tokens. Weights are random.

Run it as `python -m benchmarks.training_step`. It prints a JSON line for the device, and for each model one for Tandem
and one for each baseline. After an error, the other measurements still run, and the exit status is 1.
"""

import argparse
from pathlib import Path

from benchmarks.shapes import TIMED
from benchmarks.stages import Setup, running_stages
from benchmarks.workloads import ROWS
from bridge.models.architecture import read_architecture
from bridge.models.gated_delta import GatedDeltaNet

# The workloads on which the baselines run too.
PEER_ROWS = ("uneven", "prompts", "group")
# Each baseline is reported at the fastest of these micro-batch sizes.
PEER_TOKENS = (4608, 8192, 16384)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TIMED, default=["Qwen3-0.6B", "Qwen3-1.7B"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, help="Tandem's tokens_per_microbatch")
    parser.add_argument("--peer-widths", nargs="+", type=int, default=PEER_TOKENS, help="the baselines' micro-batches")
    parser.add_argument("--remat", default="auto", choices=["auto", "full", "attention", "matmuls", "none"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every length, for a CPU")
    parser.add_argument("--shrink", type=int, default=1, help="divides the layers and the vocabulary, for a CPU")
    parser.add_argument("--limit", type=float, default=1200, metavar="SECONDS", help="for each process")
    parser.add_argument("--output", type=Path, default=Path("runs/training_step.jsonl"), metavar="FILE")
    flags = parser.parse_args()
    ours = {"rows": flags.rows, "rounds": flags.rounds, "tokens_per_microbatch": flags.width, "remat": flags.remat}
    peer_rows = [row for row in flags.rows if row in PEER_ROWS]
    theirs = {"rows": peer_rows, "rounds": flags.rounds, "sizes": flags.peer_widths}
    with running_stages(flags.output) as runner:
        setup = Setup({}, flags.scale, runner.scratch, {})
        setup.earlier["device"] = runner.run("device", "benchmarks.device:measure", flags.limit, setup)
        for name in flags.models:
            shrunk = {key: TIMED[name][key] // flags.shrink for key in ("num_hidden_layers", "vocab_size")}
            setup = setup._replace(config=TIMED[name] | shrunk)
            results = runner.run(f"{name} tandem", "benchmarks.tandem_step:measure", flags.limit, setup, **ours)
            setup.earlier["tandem"] = results
            # In a packed row, transformers' own recurrence would pass its state from one sample to the next.
            is_hybrid = any(isinstance(layer.mixer, GatedDeltaNet) for layer in read_architecture(setup.config).layers)
            layouts = ["padded"] if is_hybrid else ["padded", "packed"]
            for layout in layouts if peer_rows else ():
                peer = "benchmarks.torch_step:measure"
                runner.run(f"{name} {layout}", peer, flags.limit, setup, layout=layout, **theirs)
        runner.exit()


if __name__ == "__main__":
    main()
