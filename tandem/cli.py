"""Parses the command line, and calls the command's module in `tandem.commands`.

`--help` and `--version` must answer at once, so whatever is slow to import is imported only where it is used.
"""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from bridge.errors import UserError
from bridge.process_memory import collect_garbage_rarely
from bridge.redaction import redact_text, remember_secrets
from tandem.environment import set_library_variables

SOURCE_HELP = "Where the versions come from: HOST:PORT of a trainer or a relay, a sync folder, or a sync folder's URL."
# The settings that `--help` shows for each of `tandem.flags.SECTIONS`, as flags with their help.
COMMON_SETTINGS = {
    "run": {
        "--run-dir DIR": "The folder for metrics, checkpoints and the model.",
        "--model.path NAME": "The model to start from.",
        "--data.path PATH": "The tasks: files, a quoted glob or a name on the hub.",
        "--eval.path PATH": "The held-out tasks.",
        "--rollout.custom-rm-path FILE.py:NAME": "Your reward function.",
        "--rollout.rm-type NAME": "Or a built-in grader, such as math.",
        "--rollout.prompts-per-step N": "How many prompts a step trains on.",
        "--rollout.n-samples-per-prompt N": "How many responses each prompt gets.",
        "--rollout.max-new-tokens N": "The most tokens in a response.",
        "--algorithm.name NAME": "The algorithm, such as grpo, dapo or ppo.",
        "--trainer.steps N": "The step at which the run ends.",
        "--trainer.learning-rate RATE": "The peak learning rate.",
        "--lora.rank N": "Train a LoRA adapter of this rank, not all weights.",
    },
    "serve": {
        "--weights SOURCE": "Where to pull versions from, such as a trainer's HOST:PORT.",
        "--listen HOST:PORT": "Where to take requests.",
        "--http HOST:PORT": "Also serve OpenAI's API here.",
        "--tensor-parallel-size N": "How many GPUs the model is split over.",
        "--max-model-len N": "The most tokens in a prompt and its response.",
    },
    "relay": {
        "--listen HOST:PORT": "Where servers reach the relay. It is required.",
        "--trainer HOST:PORT": "Where their work comes from, if SOURCE is a sync folder.",
        "--insecure": "Allow listening beyond loopback without a token in TANDEM_TOKEN.",
    },
}


class _Parser(argparse.ArgumentParser):
    section: str | None = None
    """Which settings the command takes as flags. They are added only when the command is about to run."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.section and {"-h", "--help"}.isdisjoint(args):
            from tandem.flags import add_setting_flags

            add_setting_flags(self, self.section)
        return super().parse_known_args(args, namespace)

    def format_help(self) -> str:
        if not self.section:
            return super().format_help()
        formatter = argparse.HelpFormatter(self.prog, max_help_position=42)
        formatter.start_section("common settings (--help-all lists all)")
        common = COMMON_SETTINGS[self.section].items()
        formatter.add_arguments([argparse.Action([flag], "", nargs=0, help=text) for flag, text in common])
        formatter.end_section()
        return f"{super().format_help()}\n{formatter.format_help()}"


class _HelpAll(argparse.Action):
    """Prints the help of the command's settings, and exits."""

    def __call__(self, parser: Any, namespace: Any, word: Any, option_string: str | None = None) -> None:
        from tandem.flags import describe_settings

        print(describe_settings(parser.section, word or ""), end="")
        parser.exit()


def _add_command(commands: Any, name: str, module: str, summary: str, details: str = "") -> _Parser:
    """Add the command that `tandem.commands.MODULE` runs. `tandem --help` shows only its `summary`."""

    def handler(arguments: argparse.Namespace, flags: dict[str, Any]) -> None:
        import_module(f"tandem.commands.{module}").main(arguments, flags)

    parser = commands.add_parser(name, help=summary, description=f"{summary} {details}", allow_abbrev=False)
    parser.set_defaults(handler=handler, read_flags=lambda arguments: {}, settings=[])
    return parser


def _add_settings(parser: _Parser, section: str) -> None:
    """Make the command take a flag for each setting of `section`."""
    parser.section = section
    parser.add_argument(
        "--help-all",
        action=_HelpAll,
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="WORD",
        help="Explain every setting, or those with WORD in their name, and exit.",
    )


def _add_config(parser: _Parser, own_usage: str = "") -> None:
    """Make the command read a run's config. The usage line leaves out the flags of its settings, which are many."""
    parser.usage = f"%(prog)s CONFIG {own_usage}[--SECTION.SETTING VALUE ...]"
    parser.add_argument(
        "CONFIG",
        type=Path,
        help="The run's settings, as a TOML file. Each setting may be given there or as a flag, which overrides "
        "the file: `--trainer.steps 5` is `steps = 5` under [trainer].",
    )
    _add_settings(parser, "run")


def _add_init(commands: Any) -> None:
    parser = _add_command(
        commands,
        "init",
        "init",
        "Write a small project that runs: a config, a reward and tasks.",
        "It trains a model of 135M parameters, and needs no accelerator. No existing file is replaced.",
    )
    parser.add_argument("DIR", type=Path, help="The project's folder. It is created if it does not exist.")


def _add_run(commands: Any) -> None:
    parser = _add_command(
        commands,
        "run",
        "run",
        "Train a model on this machine.",
        "This starts the trainer and the vLLM servers, trains, exports the model to run_dir, and stops them again. "
        "If run_dir already holds a run, that run is resumed.",
    )
    _add_config(parser)


def _add_train(commands: Any) -> None:
    parser = _add_command(
        commands,
        "train",
        "train",
        "Run only the trainer, for servers that run elsewhere.",
        "Start each server with `tandem serve --weights HOST:PORT`, where HOST:PORT is this trainer's "
        "weights.listen. Servers may join and leave at any time.",
    )
    parser.add_argument(
        "--replay",
        type=Path,
        metavar="DIR",
        help="Train on saved samples instead of generating, with no server. DIR has a file STEP.jsonl for each step, "
        "as a run's rollouts/ folder does.",
    )
    _add_config(parser, "[--replay DIR] ")


def _add_explore(commands: Any) -> None:
    parser = _add_command(
        commands,
        "explore",
        "explore",
        "Generate and score samples, without training.",
        "They are written to explore/rollouts/ in run_dir. If buffer.url names a durable buffer, they go there "
        "instead, for a `tandem train` with the same config.",
    )
    _add_config(parser)


def _add_eval(commands: Any) -> None:
    parser = _add_command(commands, "eval", "evaluate", "Score a model or checkpoints on the held-out sets of [eval].")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="A new or empty folder for the scores and samples. By default one is made under eval/ in run_dir.",
    )
    _add_config(parser, "[MODEL ...] [--output DIR] ")
    parser.add_argument(
        "MODEL",
        nargs="*",
        default=[],
        help="What to score: checkpoints, run folders, HuggingFace models or PEFT adapters. By default model.path.",
    )


def _add_check(commands: Any) -> None:
    parser = _add_command(
        commands,
        "check",
        "check",
        "Check a config, its data and its plugins, and print what a run would do.",
        "This needs no accelerator and starts no server.",
    )
    parser.add_argument(
        "--response",
        metavar="TEXT",
        help="Try the reward on this reply. By default it is tried on the first task's label and on a wrong reply.",
    )
    parser.add_argument(
        "--accelerator",
        metavar="NAME",
        help="Also show the trainer's mesh and memory on accelerators of this kind, such as h100 or v5e.",
    )
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="How many of those accelerators the trainer has. By default as many as trainer.mesh asks for.",
    )
    parser.add_argument(
        "--hosts",
        type=int,
        metavar="N",
        help="How many hosts those GPUs are in. By default trainer.hosts.count, or one for each 8 GPUs.",
    )
    parser.add_argument("--slices", type=int, metavar="N", help="How many slices those TPUs are in. By default one.")
    _add_config(parser, "[--response TEXT] [--accelerator NAME [--devices N] [--hosts N | --slices N]] ")


def _add_serve(commands: Any) -> None:
    parser = _add_command(
        commands,
        "serve",
        "serve",
        "Run one vLLM server that follows a trainer's weights.",
        "Without --weights it serves MODEL unchanged, for example as a teacher or a judge.",
    )
    parser.usage = "%(prog)s [MODEL] [--weights SOURCE] [--SETTING VALUE ...]"
    parser.add_argument(
        "MODEL",
        nargs="?",
        help="A HuggingFace folder or hub name. Its own weights are served until the first version arrives. Without "
        "it, the model and its settings come from --weights.",
    )
    _add_settings(parser, "serve")
    parser.add_argument(
        "--settings-from",
        metavar="VARIABLE",
        help="An environment variable that holds further settings as a JSON object. Use it to keep a key off the "
        "command line.",
    )


def _add_doctor(commands: Any) -> None:
    parser = _add_command(
        commands,
        "doctor",
        "doctor",
        "Check this machine, and test the whole training loop on a tiny model.",
        "This needs no config and downloads nothing. The exit status is 1 if a check fails.",
    )
    parser.add_argument(
        "--server.python",
        dest="server_python",
        metavar="PYTHON",
        help="Run the servers with the Python of another environment, which has Tandem's `server` extra.",
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=900,
        metavar="SECONDS",
        help="How long each command that the doctor starts may take. (default: %(default)s)",
    )
    parser.set_defaults(settings=["server.python", "time_limit"])


def _add_convert_checkpoint(commands: Any) -> None:
    parser = _add_command(
        commands,
        "convert-checkpoint",
        "convert_checkpoint",
        "Convert an Orbax checkpoint to a HuggingFace folder, or the reverse.",
    )
    parser.add_argument(
        "SRC",
        help="An Orbax checkpoint, a folder of them, a run folder or a PEFT adapter, which becomes a HuggingFace "
        "folder. Or a HuggingFace folder or hub name, which becomes a checkpoint.",
    )
    parser.add_argument("DST", type=Path, help="The folder to create.")
    parser.add_argument("--step", type=int, help="Which step to convert, if SRC holds several. By default the newest.")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="The dtype to write. By default the source model's, or float32 if rounding would lose too much of a "
        "merged adapter.",
    )
    parser.add_argument(
        "--max-shard-size",
        default="2GB",
        metavar="SIZE",
        help="The largest safetensors file to write. (default: %(default)s)",
    )
    parser.add_argument(
        "--merge",
        nargs="?",
        const="",
        metavar="BASE",
        help="Merge a LoRA checkpoint into its base model, instead of writing an adapter. Give BASE if that model has "
        "moved since training.",
    )
    parser.add_argument("--quantization", choices=["fp8"], help="Write the layers' matrices in block-scaled FP8.")
    parser.add_argument(
        "--fuse-experts",
        action="store_true",
        help="Write all experts of a layer as two stacked tensors, instead of separate tensors for each expert.",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="The HuggingFace folder or hub name of the model that was trained. Another program's checkpoint needs it "
        "for the config and tokenizer. One of Tandem's needs it only if it lacks the multi-token prediction layers.",
    )
    parser.add_argument(
        "--mapping",
        type=Path,
        metavar="FILE",
        help="A TOML file that maps another program's arrays to HuggingFace's tensors. If one is needed and not "
        "given, the command prints a draft.",
    )
    parser.add_argument(
        "--subtree",
        metavar="NAME",
        help="The part of another program's checkpoint that holds the weights, such as ema_params.",
    )
    parser.add_argument(
        "--lora-alpha",
        type=float,
        metavar="ALPHA",
        help="The alpha of a Tunix LoRA checkpoint, which does not save it.",
    )
    parser.set_defaults(
        settings=[
            "merge",
            "step",
            "dtype",
            "max_shard_size",
            "quantization",
            "fuse_experts",
            "model",
            "mapping",
            "subtree",
            "lora_alpha",
        ]
    )


def _add_pull(commands: Any) -> None:
    parser = _add_command(commands, "pull", "pull", "Download a run's newest weights as a HuggingFace folder.")
    parser.add_argument("SOURCE", help=SOURCE_HELP)
    parser.add_argument("DIR", type=Path, help="A new or empty folder, or one that this command wrote, to update it.")
    parser.add_argument("--follow", action="store_true", help="Write every new version too, until interrupted.")
    parser.set_defaults(settings=["follow"])


def _add_relay(commands: Any) -> None:
    parser = _add_command(
        commands,
        "relay",
        "relay",
        "Pull each version once for many servers, and carry their work.",
        "Point those servers' --weights at this relay, and only the relay needs to reach the trainer.",
    )
    parser.usage = "%(prog)s SOURCE --listen HOST:PORT [--trainer HOST:PORT] [--insecure]"
    parser.add_argument("SOURCE", help=SOURCE_HELP)
    _add_settings(parser, "relay")


def _add_status(commands: Any) -> None:
    parser = _add_command(commands, "status", "status", "Show a live run's step, its servers and what it waits for.")
    parser.add_argument(
        "ADDRESS",
        nargs="?",
        default="127.0.0.1:7700",
        help="HOST:PORT of a trainer (its weights.listen) or an explorer (its buffer.listen). (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="Print the status as JSON.")
    parser.set_defaults(settings=["json"])


def _add_ui(commands: Any) -> None:
    parser = _add_command(commands, "ui", "ui", "Show a run's curves, timeline and episodes in a browser.")
    parser.add_argument("RUN", type=Path, help="The folder of a live or finished run.")
    parser.add_argument(
        "--listen",
        default="127.0.0.1:7780",
        metavar="HOST:PORT",
        help="Where to serve the page. (default: %(default)s)",
    )
    parser.add_argument(
        "--insecure", action="store_true", help="Allow listening beyond loopback without a token in TANDEM_TOKEN."
    )
    parser.set_defaults(settings=["listen", "insecure"])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "tandem",
        description="Reinforcement learning on language models: a JAX trainer publishes weights, and vLLM servers pull "
        "them and generate episodes.",
        epilog="Start with `tandem init DIR`, then `tandem check CONFIG` and `tandem run CONFIG`. "
        "`tandem doctor` tests this machine, and `tandem COMMAND --help` explains a command.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("tandem-rl"))
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    _add_init(commands)
    _add_run(commands)
    _add_train(commands)
    _add_explore(commands)
    _add_eval(commands)
    _add_check(commands)
    _add_serve(commands)
    _add_doctor(commands)
    _add_convert_checkpoint(commands)
    _add_pull(commands)
    _add_relay(commands)
    _add_status(commands)
    _add_ui(commands)
    return parser


def _with_hyphens(word: str) -> str:
    """Replace the underscores in a flag's name, so that a flag may also be spelt as its key in the file is."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Return the command's own arguments, and the settings that were given as flags as a nested dictionary."""
    arguments, unknown = _parser().parse_known_args([_with_hyphens(word) for word in argv])
    if arguments.command == "eval":  # argparse does not recognise the models that follow a flag.
        arguments.MODEL += [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        from tandem.flags import suggest_flag

        flag = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        raise UserError(f"`tandem {arguments.command}` does not take {flag}.{suggest_flag(flag, arguments.settings)}")
    return arguments, arguments.read_flags(arguments)


def _show_traceback(kind: type[BaseException], error: BaseException, _: object) -> None:
    print(redact_text("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _exit_on_signal(number: int, _: object) -> NoReturn:
    """Exit by raising, so that `finally` blocks run and child processes are stopped."""
    sys.exit(128 + number)


def _run_command(arguments: argparse.Namespace, flags: dict[str, Any]) -> None:
    from rollout.processes import children
    from tandem.reporting.console import show_logs

    show_logs()
    remember_secrets(flags)
    children.guard_all()
    arguments.handler(arguments, flags)


def main() -> None:
    collect_garbage_rarely()
    set_library_variables()
    sys.excepthook = _show_traceback
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
            signal.signal(number, _exit_on_signal)
    try:
        _run_command(*parse(sys.argv[1:]))
    except (UserError, OSError) as error:
        from tandem.reporting.console import printable

        print("tandem:", printable(redact_text(str(error)), keep="\n\t"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("tandem: interrupted.", file=sys.stderr)
        sys.exit(130)
