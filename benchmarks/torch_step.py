"""The baseline GRPO step in transformers: float32 weights, fused AdamW, and bfloat16 arithmetic on a GPU."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.integrations.flex_attention import flex_attention_forward

from benchmarks.stages import Report, Setup
from benchmarks.timing import GIB, time_step
from benchmarks.workloads import CLIP, ROWS, episodes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _row(samples, width: int) -> dict[str, list]:
    """Concatenate samples into one row, padded to `width`. Each position reads `tokens` and predicts `targets`."""
    row = {name: [] for name in ("tokens", "targets", "positions", "advantage", "sampler", "weight")}
    for prompt, response, columns in samples:
        whole = prompt + response
        row["tokens"] += whole[:-1]
        row["targets"] += whole[1:]
        row["positions"] += range(len(whole) - 1)
        for name, value in columns.items():
            row[name] += [0.0] * (len(prompt) - 1) + [float(value)] * len(response)
    spare = width - len(row["tokens"])
    return {name: [*values, *(range(spare) if name == "positions" else [0] * spare)] for name, values in row.items()}


def _length(sample) -> int:
    return len(sample[0]) + len(sample[1]) - 1


def _tensors(rows: list[dict[str, list]]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([row[name] for row in rows], device=DEVICE) for name in rows[0]}


def padded(samples, tokens: int):
    """Yield micro-batches with one sample in each row, padded to the longest. The samples keep their order.

    Each comes with the number of positions that need logits: those from the end of its shortest prompt.
    """
    batches = [[]]
    for sample in samples:
        if batches[-1] and (len(batches[-1]) + 1) * max(map(_length, [*batches[-1], sample])) > tokens:
            batches.append([])
        batches[-1].append(sample)
    for batch in batches:
        width = max(map(_length, batch))
        # Padding is on the right, so the causal kernel needs no mask and is at its fastest.
        tensors = _tensors([_row([sample], width) for sample in batch]) | {"positions": None}
        yield tensors, width - min(len(prompt) for prompt, *_ in batch) + 1


def packed(samples, tokens: int):
    """Pack samples into equal rows by first-fit decreasing. transformers finds their borders from the positions."""
    rows, tokens = [], max(tokens, *map(_length, samples))
    for sample in sorted(samples, key=_length, reverse=True):
        if not (row := next((row for row in rows if sum(map(_length, [*row, sample])) <= tokens), [])):
            rows.append(row)
        row.append(sample)
    return ((_tensors([_row(row, tokens)]), tokens) for row in rows)


def flex_in_one_dtype(module, query, key, value, *arguments, **options):
    """Flex attention with queries and keys in the values' dtype.

    Under autocast, the float32 norms and RoPE leave both in float32, and not every torch casts them for this kernel.
    """
    return flex_attention_forward(module, query.to(value.dtype), key.to(value.dtype), value, *arguments, **options)


def _loss(hidden, head, targets, advantage, sampler, weight):
    logits = torch.nn.functional.linear(hidden, head)
    surprise = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    ratio = (-surprise.view_as(targets) - sampler).exp()
    return -(torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage) * weight).sum()


def make_step(config: dict, groups, layout: str, tokens: int):
    """Return the model, and a function that takes one optimizer step and returns its loss."""
    torch.manual_seed(0)
    # Flex attention skips the blocks between sequences, but has no backward pass on a CPU.
    compiled = (layout, DEVICE) == ("packed", "cuda")
    transformers.AttentionInterface.register("flex_attention", flex_in_one_dtype)
    with torch.device(DEVICE):
        shape = transformers.AutoConfig.for_model(**config)
        attention = "flex_attention" if compiled else "sdpa"
        model = transformers.AutoModelForCausalLM.from_config(shape, attn_implementation=attention)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    batches = list({"padded": padded, "packed": packed}[layout](list(episodes(groups, shape.vocab_size)), tokens))
    head_loss = _loss
    if compiled:  # The layers share one program. The model as a whole would compile each of them anew.
        torch.compiler.reset()  # After eight programs for one function, torch would stop compiling it.
        head_loss = torch.compile(_loss, dynamic=False)
        for layer in model.model.layers:
            layer.compile(dynamic=False)

    def loss_of(batch, kept):
        columns = (batch[name][:, -kept:] for name in ("targets", "advantage", "sampler", "weight"))
        with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
            hidden = model.model(batch["tokens"], position_ids=batch["positions"], use_cache=False).last_hidden_state
            return head_loss(hidden[:, -kept:], model.lm_head.weight, *columns)

    def step() -> float:
        total = 0
        for batch in batches:
            (loss := loss_of(*batch)).backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)  # This waits for the optimizer too, which is earlier on the same stream.

    return model, step


def _time_layout(setup: Setup, row: str, layout: str, tokens: int, rounds: int) -> dict[str, Any] | None:
    """Time one size of micro-batch. Return None if it does not fit."""
    if DEVICE == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    groups = ROWS[row](setup.scale)
    try:
        results = time_step(make_step(setup.config, groups, layout, tokens)[1], setup, groups, rounds)
    except torch.OutOfMemoryError:
        return None
    if DEVICE == "cuda":
        results["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    return results | {"tokens_per_microbatch": tokens}


def measure(
    report: Report,
    setup: Setup,
    layout: str,
    rows: Sequence[str],
    sizes: Sequence[int],
    rounds: int = 3,
    against: str = "tandem",
) -> None:
    """Time one baseline on each of the workloads `rows`, and report the fastest of the `sizes` of micro-batch.

    `against` names the earlier stage that timed Tandem on the same model.
    """
    platform = setup.earlier.get("device", {}).get("platform", "cpu")
    if platform != "cpu" and DEVICE == "cpu":
        raise RuntimeError(f"JAX has a {platform.upper()}, but torch sees only the CPU, so the two cannot be compared.")
    for row in rows:
        fitted = []
        for tokens in (int(size * setup.scale) for size in sizes):
            with report.attempt(f"{row} at {tokens}"):
                if results := _time_layout(setup, row, layout, tokens, rounds):
                    if isinstance(ours := setup.earlier.get(against, {}).get(row), dict):
                        results["tandem_speedup"] = results["seconds"] / ours["seconds"]
                    fitted.append(results)
                    report({row: min(fitted, key=lambda each: each["seconds"])})
                else:
                    report({f"{row} at {tokens}": "out of memory"})
        if not fitted:
            report.failures.append(row)
