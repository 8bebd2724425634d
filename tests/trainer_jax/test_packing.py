import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout import Sample
from trainer_jax.credit import Credited
from trainer_jax.packing import pack


def item(prompt, response, advantage=1.0):
    sample = Sample(tokens=list(prompt))
    sample.append(response, [-1.0] * len(response))
    return Credited(sample, advantage, 1.0)


def predictions(batches):
    """For each trained column: its advantage, the tokens that it can see, and its target."""
    for batch in batches:
        for row, column in zip(*np.nonzero(batch.weights), strict=True):
            segment, branch = batch.segments[row, column], batch.branches[row, column]
            seen = [
                at
                for at in range(column + 1)
                if batch.segments[row, at] == segment and batch.branches[row, at] in (0, branch)
            ]
            assert batch.positions[row, seen].tolist() == list(range(len(seen)))
            yield batch.advantages[row, column], batch.tokens[row, seen].tolist(), batch.targets[row, column]


# Few token values, so that prompts repeat and the padding's 0 is also a real token.
TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=20)


@given(
    st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=4)), max_size=5),
    st.integers(1, 4),
    st.integers(1, 40),
)
def test_every_response_token_is_predicted_once_from_its_own_context(groups, rows, width):
    pairs = [(prompt, response) for prompt, responses in groups for response in responses]
    batches = list(pack([item(*pair, advantage=number) for number, pair in enumerate(pairs)], rows, width))
    expected = [
        (number, prompt + response[:at], token)
        for number, (prompt, response) in enumerate(pairs)
        for at, token in enumerate(response)
    ]
    assert sorted(predictions(batches)) == sorted(expected)
    assert all(len(batch.tokens) == rows for batch in batches)


def test_a_group_holds_its_prompt_once():
    [batch] = pack([item(range(100), [7, 8, 9]) for _ in range(8)], 1, 128)
    assert np.count_nonzero(batch.segments) == 99 + 8 * 3


def test_fifty_steps_of_random_lengths_make_four_shapes():
    random, shapes = np.random.default_rng(0), set()
    for _ in range(50):
        items = [
            item([1] * random.integers(1, 200), [2] * random.integers(1, 800)) for _ in range(random.integers(1, 20))
        ]
        shapes |= {batch.tokens.shape for batch in pack(items, 2, 128)}
    assert shapes <= {(2, 128), (2, 256), (2, 512), (2, 1024)}
