"""The built-in graders, by `rm_type`. A label that is a list names several right answers."""

import string
from collections import Counter
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any, NamedTuple

from rollout.args import Args
from rollout.rewards import answers
from rollout.rewards.choices import chosen_letter
from rollout.rewards.formulas import formulas_equal
from rollout.rewards.remote import remote
from rollout.sample import Sample

CHOICES = string.ascii_uppercase[:10]


def labels_of(sample: Sample) -> list[str]:
    labels = sample.label if isinstance(sample.label, list) else [sample.label]
    texts = [format(Decimal(repr(label)).normalize(), "f") if type(label) is float else str(label) for label in labels]
    if (
        not labels
        or any(label is None or isinstance(label, dict) for label in labels)
        or not all(map(str.strip, texts))
    ):
        raise ValueError(f"The grader needs a label that is text or a number, not {sample.label!r}.")
    return texts


def _formula_of(label: str, sample: Sample) -> str:
    """A label may be a whole solution."""
    return answers.last_boxed(label) or label.rpartition("####")[2].strip().strip("$")


async def _is_right(args: Args, sample: Sample, answer: str | None) -> bool:
    for label in labels_of(sample):
        if await formulas_equal(_formula_of(label, sample), answer or "", args.rm_timeout):
            return True
    return False


async def math(args: Args, sample: Sample) -> float:
    return float(await _is_right(args, sample, answers.last_boxed(sample.response)))


async def deepscaler(args: Args, sample: Sample) -> float:
    reply = answers.after_thought(sample.response) if answers.END_OF_THOUGHT in sample.response else ""
    return float(await _is_right(args, sample, answers.last_boxed(reply)))


async def dapo(args: Args, sample: Sample) -> float:
    return 1.0 if await _is_right(args, sample, answers.last_answer_line(sample.response)) else -1.0


def _letter_of(label: str, sample: Sample) -> str:
    """A label is a letter, the text of one of `metadata["choices"]`, or a choice's index from 0."""
    label, choices = label.strip(), sample.metadata.get("choices") or []
    lettered = choices.items() if isinstance(choices, dict) else zip(CHOICES, choices, strict=False)
    by_text = {str(text).strip(): str(letter).upper() for letter, text in lettered}
    if len(letter := label.strip("(). ").upper()) == 1 and letter in CHOICES:
        if by_text.get(label, letter) != letter:
            raise ValueError(f"The label {label!r} is both a letter and the text of choice {by_text[label]}.")
        return letter
    if label in by_text and not isinstance(sample.label, int):
        return by_text[label]
    if label.isdecimal() and int(label) < len(CHOICES):
        return CHOICES[int(label)]
    raise ValueError(f"The label {label!r} is not a letter from A to J, an index from 0, or one of the choices.")


async def gpqa(args: Args, sample: Sample) -> float:
    right = [_letter_of(label, sample) for label in labels_of(sample)]
    return float(chosen_letter(answers.after_thought(sample.response)) in right)


def _token_f1(reply: str, label: str) -> float:
    given, right = answers.squad_words(reply), answers.squad_words(label)
    if not right:  # It was an article, or punctuation.
        return float(reply.strip(" .\n").lower() == label.strip(" .").lower())
    if given != right and any(words in (["yes"], ["no"]) for words in (given, right)):
        return 0.0
    return 2 * (Counter(given) & Counter(right)).total() / (len(given) + len(right))


async def f1(args: Args, sample: Sample) -> float:
    return max(_token_f1(answers.after_thought(sample.response), label) for label in labels_of(sample))


async def gsm8k(args: Args, sample: Sample) -> float:
    right = [answers.last_number(label.rpartition("####")[2]) for label in labels_of(sample)]
    if None in right:
        raise ValueError(f"The label {sample.label!r} has no number.")
    return float(answers.last_number(sample.response) in right)


class Grader(NamedTuple):
    grade: Callable[[Args, Sample], Awaitable[Any]]
    form: str = "%s"  # How a reply gives its answer.
    answer_of: Callable[[str, Sample], str] = lambda label, sample: label

    def right_reply(self, sample: Sample) -> str:
        return self.form % self.answer_of(labels_of(sample)[0], sample)


GRADERS = {
    "math": Grader(math, "\\boxed{%s}", _formula_of),
    "deepscaler": Grader(deepscaler, "</think> \\boxed{%s}", _formula_of),
    "dapo": Grader(dapo, "Answer: %s", _formula_of),
    "gpqa": Grader(gpqa, "Answer: %s", _letter_of),
    "f1": Grader(f1),
    "gsm8k": Grader(gsm8k),
    "remote": Grader(remote),
}
