"""The command's help, its flags for task paths, and its suggestions for other frameworks' names."""

import re
import sys
from pathlib import Path

import pytest

from bridge.errors import UserError
from tandem.cli import COMMON_SETTINGS, parse
from tandem.config import RunConfig, load_config, setting_names
from tandem.flags import SECTIONS
from tandem.other_names import OTHER_NAMES
from tandem.records.run_folder import RunFolder
from tests.support.processes import Command

MINIMAL = 'run_dir = "out"\nmodel.path = "m"\n'
COMMANDS = "init run train explore eval check serve doctor convert-checkpoint pull relay status ui"
LISTS_IMPORTED_PACKAGES = f"""
import contextlib, io, sys
before = set(sys.modules)
from tandem.cli import main
for words in (["--version"], ["--help"], *([command, "--help"] for command in "{COMMANDS}".split())):
    sys.argv[1:] = words
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main()
        except SystemExit as stop:
            assert stop.code == 0 and printed.getvalue()
packages = {{name.partition(".")[0] for name in sys.modules.keys() - before}}
print(*sorted(packages - sys.stdlib_module_names))
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(text, *words):
        Path("project/config.toml").write_text(text)
        arguments, flags = parse(["run", *words, "project/config.toml"])
        return load_config(arguments.CONFIG, flags)

    return load


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def help_of(words):
        with pytest.raises(SystemExit):
            parse(words.split())
        return capsys.readouterr().out

    return help_of


@pytest.mark.slow
def test_help_and_version_import_no_library(tmp_path):
    with Command(tmp_path / "log", "-c", LISTS_IMPORTED_PACKAGES, program=sys.executable) as command:
        assert command.finish().split() == ["bridge", "tandem"]


def test_each_commands_help_is_short(help_of):
    assert re.findall(r"^ {4}(\S+)", help_of("--help"), re.MULTILINE) == COMMANDS.split()
    for command in COMMANDS.split():
        assert len(help_of(f"{command} --help").splitlines()) <= 50
    text = help_of("eval config.toml --seed 1 -h")
    assert text.startswith("usage: tandem eval CONFIG [MODEL ...] [--output DIR] [--SECTION.SETTING VALUE ...]\n")
    assert text.index("--output") < text.index("--run-dir")


def test_the_settings_in_the_short_help_exist():
    for section, flags in COMMON_SETTINGS.items():
        shown = {flag.split()[0].removeprefix("--").replace("-", "_") for flag in flags}
        assert shown <= set(setting_names(SECTIONS[section]))


def test_help_all_explains_every_setting_or_those_with_a_word(help_of):
    def flags_in(text):
        return set(re.findall(r"^  --([\w.-]+)", text, re.MULTILINE))

    everything = help_of("run --help-all")
    names = list(setting_names(RunConfig))
    leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
    assert flags_in(everything) >= {name.replace("_", "-") for name in leaves} - {"models"}
    text = " ".join(everything.split())
    assert "(default: 127.0.0.1:7700)" in text
    assert [noise for noise in ("default: null", "default factory", "from JSON string") if noise in text] == []
    assert flags_in(help_of("run --help-all adam_beta")) == {"trainer.adam-beta1", "trainer.adam-beta2"}
    assert flags_in(help_of("run --help-all num_generations")) == {"rollout.n-samples-per-prompt"}
    with pytest.raises(UserError, match="No setting has 'zebra' in its name"):
        parse(["serve", "--help-all", "zebra"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jsonl", "a.jsonl"),
        ("2024", "2024"),
        ("[ab]*.csv", "[ab]*.csv"),
        ("one, two.csv", "one, two.csv"),
        ("a.csv,b*.csv", ["a.csv", "b*.csv"]),
        ("['a.csv', 'b.csv']", ["a.csv", "b.csv"]),
        ('["a.csv"]', ["a.csv"]),
    ],
)
def test_a_flag_gives_one_task_path_or_several(load, tmp_path, text, expected):
    (tmp_path / "one, two.csv").touch()
    config = load(MINIMAL, "--data.path", "replaced.csv", "--data.path", text, "--eval.path", text)
    absolute = f"{tmp_path}/{expected}" if isinstance(expected, str) else [f"{tmp_path}/{name}" for name in expected]
    assert config.data.path == config.eval.path == absolute


def test_a_list_of_paths_is_relative_to_the_file_and_is_saved_with_the_run(load, tmp_path):
    config = load(MINIMAL + 'eval.sets.hard.path = ["a/*.csv", "owner/name"]')
    assert config.eval.all_sets(config.data)["hard"].path == [f"{tmp_path}/project/a/*.csv", "owner/name"]
    RunFolder(tmp_path / "run").write_config(config)
    assert load((tmp_path / "run/config.toml").read_text()).eval == config.eval


def test_every_suggested_setting_exists_and_no_other_name_has_two_meanings():
    assert OTHER_NAMES.keys() <= set(setting_names(RunConfig))
    theirs = " ".join(OTHER_NAMES.values()).split()
    assert len(theirs) == len(set(theirs))


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("data.path = []", "", "data.path = []: Give a path, or a list of paths."),
        ('data.path = ["a.csv", 3]', "", "Give a path, or a list of paths."),
        ("", "--data.path a.csv,", "Give a path, or a list of paths."),
        ("trainer.lr = 1e-6", "", "trainer.lr is not a setting. Did you mean trainer.learning_rate?"),
        ("data.max_response_length = 9", "", "Did you mean rollout.max_new_tokens?"),
        ("eval.max_response_length = 9", "", "Did you mean eval.max_new_tokens?"),
        ('loss_type = "dapo"', "", "Did you mean algorithm.normalisation?"),
        ("inference.parallel.tp = 8", "", "Did you mean server.tensor_parallel_size for inference.parallel.tp?"),
        ("num_generations = 4", "", "Did you mean rollout.n_samples_per_prompt?"),
        ("critic.optim.lr = 1e-5", "", "Did you mean algorithm.critic_learning_rate for critic.optim.lr?"),
        ("", "--lr=1e-6", "Did you mean --trainer.learning-rate?"),
        ("", "--learning_rate=1e-6", "Did you mean --trainer.learning-rate?"),
        ("", "--rollout-max-response-len=9", "Did you mean --rollout.max-new-tokens?"),
        ("", "--rollout.num_generations=4", "Did you mean --rollout.n-samples-per-prompt?"),
    ],
)
def test_a_mistake_comes_with_what_to_write(load, text, words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(MINIMAL + text, *words.split())


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("run c.toml actor_rollout_ref.rollout.n=5", "Did you mean --rollout.n-samples-per-prompt?"),
        ("run c.toml trainer.steps=5", "Did you mean --trainer.steps?"),
        ("run c.toml --data.path a.parquet b.parquet", "put quotes around the glob."),
        ("status --lr=1", "does not take --lr."),
    ],
)
def test_a_stray_word_gets_advice_that_fits_the_command(words, ending):
    with pytest.raises(UserError, match=f"{re.escape(ending)}$"):
        parse(words.split())
