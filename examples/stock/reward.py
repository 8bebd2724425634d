import re

from rollout import Args, Sample


def first_number(args: Args, sample: Sample) -> float:
    """1 when the first number in the reply is the label."""
    number = re.search(r"\d+", sample.response)
    return float(number is not None and number[0] == str(sample.label))
