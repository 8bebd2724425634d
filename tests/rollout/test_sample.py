import json

import pytest

from rollout import Sample
from rollout.sample import VersionSpan


def test_tokens_appended_without_logprobs_are_masked():
    sample = Sample(tokens=[1, 2])
    sample.append([3], [-0.5])
    sample.append([4, 5])
    sample.append([6], [-0.25])
    assert (sample.tokens, sample.response_length) == ([1, 2, 3, 4, 5, 6], 4)
    assert (sample.loss_mask, sample.rollout_log_probs) == ([1, 0, 0, 1], [-0.5, 0, 0, -0.25])
    with pytest.raises(ValueError, match="1 logprobs for 2 tokens"):
        sample.append([7, 8], [-1.0])


def test_a_sample_survives_one_line_of_json():
    spans = [VersionSpan("abc", 3, 0, 1)]
    sample = Sample(response="a\nb\u2028", reward={"right": 0.0}, status=Sample.Status.TRUNCATED, weight_versions=spans)
    [line] = sample.to_json().splitlines()
    assert json.loads(line)["status"] == "truncated"
    assert Sample.from_dict(json.loads(line)) == sample
