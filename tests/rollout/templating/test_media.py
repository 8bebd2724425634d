"""Media in a task's other columns are refused, in the forms that verl's and TRL's data sets have."""

import pytest

from bridge.errors import UserError
from rollout.templating.media import refuse_media


@pytest.mark.parametrize(
    "columns",
    [
        {"images": [{"bytes": b"\x89PNG", "path": None}]},
        {"image": "cats/1.JPG"},
        {"images": "['cats/1.png']"},
        {"image_url": "data:image/png;base64,AAAA"},
        {"videos": [{"video": "file:///clip"}]},
        {"audio": {"array": [0.1], "sampling_rate": 16000}},
    ],
)
def test_media_are_refused_for_a_model_with_a_tower_and_are_metadata_for_others(columns):
    with pytest.raises(UserError, match=f"tasks.jsonl, line 3: the column '{min(columns)}' .* text only"):
        refuse_media("What is this?", columns, "tasks.jsonl, line 3", model_has_tower=True)
    refuse_media("What is this?", columns, "", model_has_tower=False)


def test_a_placeholder_is_refused_for_any_model_but_only_with_its_column():
    prompt = [{"role": "user", "content": "<image>Find x."}]
    with pytest.raises(UserError, match="the column 'images'"):
        refuse_media(prompt, {"images": ["figure"]}, "line 1", model_has_tower=False)
    refuse_media(prompt, {"images": [], "videos": ["figure"]}, "line 1", model_has_tower=False)


def test_a_containers_image_is_no_picture():
    refuse_media("Fix the bug.", {"image": "swebench/django:latest"}, "", model_has_tower=True)
