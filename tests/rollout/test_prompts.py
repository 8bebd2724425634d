import shutil

import pytest

from bridge.errors import UserError
from rollout.prompts import PromptEncoder
from rollout.settings import ModelSettings
from rollout.tasks import Task
from tests.models import WORDS


def task(prompt):
    return Task(0, prompt, None, {}, "tasks.jsonl, line 7")


def words(folder, prompt, apply_chat_template=True, **model):
    encoder = PromptEncoder(folder, ModelSettings(path=str(folder), **model), apply_chat_template)
    return " ".join(WORDS[token] for token in encoder.encode(task(prompt)))


def test_text_becomes_one_user_message_with_one_bos(tiny):
    assert words(tiny(), "a b") == words(tiny(), [{"role": "user", "content": "a b"}]) == "<s> <user> a b <assistant>"


def test_the_template_can_be_turned_off_replaced_or_given_variables(tiny, tmp_path):
    (tmp_path / "mine.jinja").write_text("z {{ messages[0].content }}", encoding="utf-8-sig")
    assert {words(tiny(), text, apply_chat_template=False) for text in ("a b", "<s> a b")} == {"<s> a b"}
    assert words(tiny(), "a b", chat_template=str(tmp_path / "mine.jinja")) == "z a b"
    assert words(tiny(), "a", chat_template_kwargs={"suffix": "q"}) == "<s> <user> a <assistant> q"


def test_a_prompt_is_never_read_as_a_template(tiny):
    assert words(tiny(), "{{ 1+1 }}") == "<s> <user> <unk> <unk> <unk> <assistant>"


def test_a_model_without_a_template_says_what_to_set(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(UserError, match="apply_chat_template"):
        words(folder, "a")


def test_a_prompt_must_leave_room_for_one_token(tiny):
    encoder = PromptEncoder(tiny(), ModelSettings(path="."), True)
    encoder.check([task("a b")], "question", context_length=6)
    with pytest.raises(UserError, match="line 7: the column 'question' makes a prompt of 5 tokens"):
        encoder.check([task("a b")], "question", context_length=5)
