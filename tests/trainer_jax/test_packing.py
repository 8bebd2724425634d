import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer_jax import packing
from trainer_jax.credit import Item


def item(prompt, response, advantage=1.0):
    return Item([*prompt, *response], {"mask": np.ones(len(response)), "advantage": np.full(len(response), advantage)})


def pack(items, rows, width):
    for batch, places in packing.pack(items, rows, width, ["mask", "advantage"]):
        assert all(batch.targets[at].tolist() == items[n].tokens[-items[n].length :] for n, at in places.items())
        yield batch


def predictions(batches):
    """For each trained column: its advantage, the tokens that it can see, and its target."""
    for batch in batches:
        for row, column in zip(*np.nonzero(batch.columns["mask"]), strict=True):
            segment, branch = batch.segments[row, column], batch.branches[row, column]
            seen = [
                at
                for at in range(column + 1)
                if batch.segments[row, at] == segment and batch.branches[row, at] in (0, branch)
            ]
            assert batch.positions[row, seen].tolist() == list(range(len(seen)))
            yield batch.columns["advantage"][row, column], batch.tokens[row, seen].tolist(), batch.targets[row, column]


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


def test_the_devices_of_a_micro_batch_get_even_numbers_of_tokens():
    [batch] = pack(
        [item([n, n], [1] * (length - 1)) for n, length in enumerate((50, 40, 30, 30, 20, 10, 30, 30))], 4, 128
    )
    assert np.count_nonzero(batch.segments, 1).tolist() == [60] * 4


def test_fifty_steps_of_random_lengths_make_four_shapes():
    random, shapes = np.random.default_rng(0), set()
    for _ in range(50):
        items = [
            item([1] * random.integers(1, 200), [2] * random.integers(1, 800)) for _ in range(random.integers(1, 20))
        ]
        shapes |= {batch.tokens.shape for batch in pack(items, 2, 128)}
    assert shapes <= {(2, 128), (2, 256), (2, 512), (2, 1024)}
