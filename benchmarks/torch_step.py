"""The peers' GRPO step in transformers: float32 weights, fused AdamW, and bfloat16 arithmetic on a GPU."""

import torch
import transformers

from benchmarks.workloads import CLIP, episodes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _row(samples, width: int) -> dict[str, list]:
    """Each column reads `tokens` and is scored on `targets`."""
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
    """In the order of their groups, each micro-batch as wide as its longest. Logits start at its shortest prompt."""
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
    """First fit, the longest first, into rows of one width. transformers finds the borders from the positions."""
    rows, tokens = [], max(tokens, *map(_length, samples))
    for sample in sorted(samples, key=_length, reverse=True):
        if not (row := next((row for row in rows if sum(map(_length, [*row, sample])) <= tokens), [])):
            rows.append(row)
        row.append(sample)
    return ((_tensors([_row(row, tokens)]), tokens) for row in rows)


def make_step(config: dict, groups, layout: str, tokens: int):
    """Gives a function that takes one optimizer step and returns its loss."""
    torch.manual_seed(0)
    # Flex attention skips the blocks between sequences, but has no backward pass on a CPU.
    attention = "flex_attention" if (layout, DEVICE) == ("packed", "cuda") else "sdpa"
    with torch.device(DEVICE):
        shape = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(shape, attn_implementation=attention)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    batches = list({"padded": padded, "packed": packed}[layout](list(episodes(groups, shape.vocab_size)), tokens))

    def loss_of(batch, kept):
        with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
            logits = model(
                batch["tokens"], position_ids=batch["positions"], use_cache=False, logits_to_keep=kept
            ).logits
        targets, advantage, sampler, weight = (
            batch[n][:, -kept:] for n in ("targets", "advantage", "sampler", "weight")
        )
        surprise = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        ratio = (-surprise.view_as(targets) - sampler).exp()
        return -(torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage) * weight).sum()

    loss_of = torch.compile(loss_of) if layout == "packed" else loss_of

    def step() -> float:
        total = 0
        for batch in batches:
            (loss := loss_of(*batch)).backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return model, step
