import re
from pathlib import Path

import pytest

from bridge.errors import UserError
from tandem.cli import parse
from tandem.config import load_config
from tandem.records.run_folder import RunFolder

MINIMAL = """run_dir = "out"
[model]
path = "some/model"
[data]
path = "tasks.jsonl"
[rollout]
custom_rm_path = "reward.py:score"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(text=MINIMAL, *flags):
        Path("project/config.toml").write_bytes(text.encode())
        args, settings = parse(["run", "project/config.toml", *flags])
        return load_config(args.CONFIG, settings)

    return load


def test_paths_are_relative_to_the_file_or_for_a_flag_to_the_working_folder(load, tmp_path):
    config = load(MINIMAL, "--run-dir", "elsewhere")
    assert config.run_dir == f"{tmp_path}/elsewhere"
    assert config.data.path == f"{tmp_path}/project/tasks.jsonl"
    assert config.rollout.custom_rm_path == f"{tmp_path}/project/reward.py:score"
    assert config.model.path == "some/model"
    (tmp_path / "project/some/model").mkdir(parents=True)
    assert load().model.path == f"{tmp_path}/project/some/model"


def test_a_flag_overrides_one_setting_and_keeps_its_neighbours(load):
    text = MINIMAL + "[trainer]\nsteps = 7\nlearning_rate = 0.5\n[server]\nengine_args = { seed = 1 }"
    flags = (
        "--trainer.steps 5 --seed=1 --trainer.mesh.fsdp 2 --rollout.max_new_tokens 3 --data.shuffle false --insecure"
    )
    config = load(text, *flags.split(), "--rollout.servers", "a:1,b:2", "--server.engine-args", '{"block_size": 64}')
    assert (config.trainer.steps, config.trainer.learning_rate, config.trainer.mesh.fsdp) == (5, 0.5, 2)
    assert (config.seed, config.rollout.max_new_tokens, config.data.shuffle, config.insecure) == (1, 3, False, True)
    assert (config.rollout.servers, config.server.engine_args) == (["a:1", "b:2"], {"seed": 1, "block_size": 64})


def test_a_set_takes_what_it_leaves_out_from_its_section_and_then_from_data(load, tmp_path):
    sets = """
        [rollout.rewards.style]
        custom_rm_path = "style.py:score"
        [data.sets.hub]
        path = "some/set"
        label_key = ""
        [eval]
        temperature = 0.5
        [eval.sets.hard]
        path = "some/hard.csv"
        """
    config = load(MINIMAL + sets, "--data.prompt-key", "q", "--data.split", "a", "--buffer.url", "sqlite:///b.db")
    described = [(name, s.path, s.prompt_key, s.label_key, s.split) for name, s in config.data.all_sets().items()]
    assert described == [
        ("train", f"{tmp_path}/project/tasks.jsonl", "q", None, "a"),
        ("hub", "some/set", "q", "", None),
    ]
    [hard] = config.eval.all_sets(config.data).values()
    assert (hard.path, hard.prompt_key, hard.temperature) == (f"{tmp_path}/project/some/hard.csv", "q", 0.5)
    assert config.rollout.rewards["style"].custom_rm_path == f"{tmp_path}/project/style.py:score"
    assert config.buffer.url == f"sqlite:///{tmp_path}/b.db"


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load("\ufeff" + MINIMAL.replace("\n", "\r\n")) == load()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (
            MINIMAL + "[trainer]\nlearning_rat = 1",
            "",
            "trainer.learning_rat is not a setting. Did you mean trainer.learning_rate?",
        ),
        (MINIMAL + "steps = 1", "", "rollout.steps is not a setting. Did you mean trainer.steps?"),
        (MINIMAL, "--trainer.step 1", "Did you mean --trainer.steps?"),
        (MINIMAL, "--trainer.steps many", "trainer.steps = 'many'"),
        (MINIMAL, "--trainer.learning-rate nan", "trainer.learning_rate"),
        (MINIMAL, "--rollout.temperature 0", "rollout.temperature"),
        (MINIMAL + "min_p = 0.1", "", "rollout.min_p is not a setting"),
        (MINIMAL + "top_p = 0", "", "rollout.top_p"),
        (MINIMAL + "top_k = 1", "", "nothing is learnt"),
        (MINIMAL + "top_k = 513", "", "from 2 to 512"),
        (MINIMAL, "--weights.listen 7700", "HOST:PORT"),
        (MINIMAL + "[server]\nengine_args = { logprobs_mode = 'raw_logprobs' }", "", "Tandem sets logprobs_mode"),
        (MINIMAL.replace('path = "some/model"', ""), "", "model.path is required"),
        (MINIMAL + "[data.sets.a]\nweight = 2", "", "sets.a.path is required"),
        (MINIMAL + "[data.sets.a]\nwieght = 2", "", "data.sets.a.wieght is not a setting. Did you mean weight?"),
        (MINIMAL + "overlong_tokens = 999", "", "overlong_tokens cannot exceed"),
        (MINIMAL + "[models.a]\npath = 'm'\nurl = 'http://u:pw@host'", "", "may hold no password"),
        (MINIMAL + "[models.a]\npath = 'm'\nurl = 'http://host:abc'", "", "models.a: Port"),
        (MINIMAL + "[models.a]\npaht = 'm'", "", "models.a.paht is not a setting. Did you mean path?"),
        (MINIMAL + "[models.a]\npath = 'm'", "--rollout.publish-only --rollout.servers a:1", "servers or a url"),
        (MINIMAL + "oops", "", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(load, text, flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text, *flags.split())


def test_groups_still_inherit_when_a_runs_settings_are_read_back(load, tmp_path):
    config = load(MINIMAL + "[server]\ndrain = true\n[server.groups.a]\ncount = 2\n[models.b]\npath = 'm'")
    RunFolder(tmp_path / "run").write_config(config)
    again = load((tmp_path / "run" / "config.toml").read_text())
    assert again.server_groups() == config.server_groups()
    assert (again.server_groups()["a"].drain, again.server_groups()["a"].count) == (True, 2)


def test_float32_versions_make_the_policys_servers_compute_in_float32(load):
    text = MINIMAL + "[server.groups.a]\nengine_args = { max_num_seqs = 8 }\n[server.groups.b]\n"
    text += "[models.judge]\npath = 'a/judge'\n"
    for flags, dtype in ((["--weights.dtype", "float32"], "float32"), ([], None)):
        groups = load(text, *flags).server_groups()
        assert [groups[name].engine_args.get("dtype") for name in ("a", "b", "judge")] == [dtype, dtype, None]
        assert groups["a"].engine_args["max_num_seqs"] == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('dtype = "bfloat16"', 'weights.dtype = "float32" needs servers that compute in float32.*"bfloat16"'),
        ('data_parallel_size = "2"', "data_parallel_size must be a positive integer"),
    ],
)
def test_engine_args_that_cannot_work_are_refused(load, arguments, message):
    with pytest.raises(UserError, match=message):
        load(MINIMAL + f"[server]\nengine_args = {{ {arguments} }}\n", "--weights.dtype", "float32")


SETS = 'run_dir = "out"\nmodel.path = "m"\n[data.sets.a]\npath = "a.jsonl"\nrm_type = "f1"\nprompt_key = "q"\n'


@pytest.mark.parametrize(
    ("text", "flag", "winner"),
    [
        (MINIMAL, "--rollout.rm-type=math", "rollout.custom_rm_path"),
        (MINIMAL, "--data.rm-type=math", "rollout.custom_rm_path"),
        (MINIMAL + "[trainer]\nsteps = 5", "--trainer.epochs=2", "trainer.steps"),
        (MINIMAL + "[server.groups.big]\nmax_model_len = 9", "--server.max-model-len=5", "server.groups.big"),
        (SETS, "--rollout.rm-type=math", "data.sets.a.rm_type"),
        (SETS, "--data.prompt-key=text", "data.sets.a.prompt_key"),
        (SETS + '[eval.sets.b]\npath = "b.jsonl"\ntemperature = 0', "--eval.temperature=1", "eval.sets.b.temperature"),
    ],
)
def test_a_flag_that_the_file_outranks_is_refused(load, text, flag, winner):
    setting = flag.partition("=")[0].removeprefix("--").replace("-", "_")
    with pytest.raises(UserError, match=f"^{setting} would have no effect, because {winner}"):
        load(text, flag)


def test_a_flag_that_applies_anywhere_is_allowed(load):
    assert load(MINIMAL, "--rollout.rm-type=math", "--rollout.custom-rm-path=").rollout.rm_type == "math"
    assert load(SETS + '[eval]\npath = "b.jsonl"', "--rollout.rm-type=math").rollout.rm_type == "math"
    assert load(SETS, "--rollout.custom-rm-path=json.loads").rollout.custom_rm_path == "json.loads"
    assert load(MINIMAL + "[trainer]\nepochs = 2", "--trainer.steps=5").trainer.steps == 5


def test_a_saved_config_needs_its_secrets_again(load):
    saved = MINIMAL + 'rm_url = "http://me:REDACTED@judge/score"'
    with pytest.raises(UserError, match=r"rollout\.rm_url holds a secret"):
        load(saved)
    assert load(saved, "--rollout.rm-url=http://me:hunter22@judge/score").rollout.rm_url.endswith("22@judge/score")
    assert load(MINIMAL, "--data.system-prompt=Write REDACTED for names.").data.system_prompt.startswith("Write")
    assert load(MINIMAL + 'plugin_options.mask = "REDACTED"').rollout.plugin_options == {"mask": "REDACTED"}


def test_a_bad_setting_is_reported_without_its_password(load):
    with pytest.raises(UserError, match="judge/score") as error:
        load(MINIMAL, "--rollout.rm-url=ftp://me:hunter22@judge/score")
    assert "hunter22" not in str(error.value)
