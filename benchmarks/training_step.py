"""The training step on one device, beside transformers on the same tokens. Weights are random.

Run it as `python -m benchmarks.training_step`. It needs only jax, flax, optax, numpy, torch and transformers.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from benchmarks import workloads
from benchmarks.shapes import PUBLISHED

# For each row: its tokens, the number of groups, and whether the peers run.
ROWS = {
    "uneven": (workloads.uneven_responses, 8, True),
    "prompts": (workloads.long_prompts, 4, True),
    "long": (workloads.long_sequences, 4, False),
    "tenfold": (lambda count, scale: 10 * workloads.uneven_responses(count, scale), 8, False),
}
# Each peer counts at the fastest of these sizes of micro-batch, and never compute a layer again.
PEER_TOKENS = (16384, 8192, 4608)


def timed(step, rounds: int) -> float:
    """The median, after a round that compiles."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return median(times[1:])


def product_rate(rounds: int) -> tuple[str, float]:
    """The device's name, and its operations a second on large matrices."""
    import jax

    size, dtype, count = (2048, "float32", 2) if jax.default_backend() == "cpu" else (8192, "bfloat16", 200)
    matrix, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jax.numpy.matmul)

    def products():
        for _ in range(count):
            last = product(matrix, matrix)
        last.block_until_ready()

    return jax.devices()[0].device_kind, count * 2 * size**3 / timed(products, rounds)


def tandem(config: dict, groups, rounds: int, **changes) -> tuple[float, str]:
    """Packing is timed too."""
    import jax

    from benchmarks import bare
    from trainer_jax.attention.choice import first_correct, kernels_for
    from trainer_jax.mesh import MeshShape
    from trainer_jax.sharding import arrange, device_memory

    model, mesh, platform = (
        bare.architecture(config),
        arrange(MeshShape(1, 1, 1, 1), jax.devices()),
        jax.default_backend(),
    )
    kernel = first_correct(kernels_for(platform), mesh, model, "bfloat16")
    learner, budget = bare.assemble(model, mesh, platform, kernel, device_memory(), **changes)
    bare.randomise(learner)
    items = bare.items(groups, model.vocab_size)

    def step():
        assert not learner.learn(items, bare.TRAINER["learning_rate"])["skipped"]
        jax.block_until_ready(learner.params)

    seconds, memory = timed(step, rounds), jax.devices()[0].memory_stats()
    how = f"{kernel.name if kernel else 'plain attention'}, rows of {budget.width()}, {budget.remat(budget.width())}"
    return seconds, how + (f", a peak of {memory['peak_bytes_in_use'] / 2**30:.1f} GiB" if memory else "")


def peer(config: dict, groups, rounds: int, layout: str, tokens: int) -> float | None:
    import torch

    from benchmarks.torch_step import make_step

    try:
        return timed(make_step(config, groups, layout, tokens)[1], rounds)
    except torch.OutOfMemoryError:
        return None


def alone(function, *arguments, **keywords):
    """In a process of its own, which has the whole device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def operations(config: dict, groups) -> float:
    """The least that both passes need: each prompt once, the head on responses, and the visible pairs of tokens."""
    hidden, width = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    layer = hidden * (
        2 * width + 2 * config["num_key_value_heads"] * config["head_dim"] + 3 * config["intermediate_size"]
    )
    trained = sum(len(response) for _, responses in groups for response in responses)
    tokens = trained + sum(len(prompt) - 1 for prompt, _ in groups)
    pairs = sum(len(p) ** 2 / 2 + sum(len(r) * (len(p) + len(r) / 2) for r in rs) for p, rs in groups)
    return 6 * (
        config["num_hidden_layers"] * (layer * tokens + 2 * width * pairs) + hidden * config["vocab_size"] * trained
    )


def compare(config: dict, row: str, flags: argparse.Namespace, rate: float) -> float:
    make, count, has_peers = ROWS[row]
    groups = make(count, flags.scale)
    tokens = sum(len(prompt) + len(response) for prompt, responses in groups for response in responses)
    ours, how = alone(tandem, config, groups, flags.rounds, tokens_per_microbatch=flags.width, remat=flags.remat)
    print(f"  {row}: {tokens:,} tokens in {ours:.2f} s, {tokens / ours:,.0f} a second ({how})")
    print(f"    {operations(config, groups) / ours / rate:.0%} of the rate of matrix products", flush=True)
    for layout in ("padded", "packed") if has_peers else ():
        sizes = (int(each * flags.scale) for each in PEER_TOKENS)
        times = [(seconds, n) for n in sizes if (seconds := alone(peer, config, groups, flags.rounds, layout, n))]
        if times:
            theirs, size = min(times)
            print(f"    {theirs / ours:.2f} times as fast as transformers {layout}: {theirs:.2f} s, {size} at a time")
        else:
            print(f"    transformers {layout} ran out of memory")
    return ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PUBLISHED, default=["Qwen3-0.6B", "Qwen3-1.7B"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, help="Tandem's tokens_per_microbatch")
    parser.add_argument("--remat", default="auto", choices=["auto", "full", "matmuls", "none"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every length, for a CPU")
    parser.add_argument("--shrink", type=int, default=1, help="divides the layers and the vocabulary, for a CPU")
    flags = parser.parse_args()
    device, rate = alone(product_rate, flags.rounds)
    print(f"{device}: {rate / 1e12:.3g} TFLOP/s in matrix products")
    for name in flags.models:
        print(name)
        config = PUBLISHED[name] | {
            key: PUBLISHED[name][key] // flags.shrink for key in ("num_hidden_layers", "vocab_size")
        }
        seconds = {row: compare(config, row, flags, rate) for row in flags.rows}
        if {"uneven", "tenfold"} <= seconds.keys():
            print(f"  Ten times the tokens take {seconds['tenfold'] / seconds['uneven']:.2f} times as long.")
