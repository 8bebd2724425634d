"""Defines a run's settings, and loads them from a TOML file and from flags, which override the file."""

import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import Field, NonNegativeFloat, NonNegativeInt, ValidationError

from bridge.errors import UserError, suggestion
from bridge.redaction import HIDDEN, redact, redact_settings, remember_secrets
from bridge.settings import Address, Anchored, Section, WeightSettings, absolute, names_object
from rollout.data.settings import DataSettings, EvalSettings
from rollout.kept_tokens import Truncation
from rollout.server.settings import FrozenModel, Name, ServerGroup, ServerSettings
from rollout.settings import BufferSettings, GatewaySettings, ModelSettings, RolloutSettings
from tandem.other_names import suggest_our_name
from tandem.precedence import by_dotted_name, check_flags_apply
from trainer_jax.rl.algorithms import AlgorithmSettings
from trainer_jax.settings import LoraSettings, TrainerSettings

S = TypeVar("S", bound=Section)


class MetricsSettings(Section):
    """The `[metrics]` section: where metrics are sent in addition to metrics.jsonl, and how many samples are kept."""

    tensorboard: bool = True
    """Write each step's metrics as TensorBoard events, to tensorboard/ in the run folder."""

    prometheus: Address | None = None
    """The HOST:PORT at which Prometheus can scrape the newest metrics, under /metrics. By default none are served."""

    wandb_project: str | None = None
    """The Weights & Biases project to log the metrics to, which needs the `wandb` extra. By default none."""

    rollout_megabytes: NonNegativeFloat = 32
    """How many megabytes of each step's samples a trainer keeps in rollouts/. Further groups are only summarised. 0
    keeps all."""


class RunConfig(Section):
    """The settings of `tandem run`, `train`, `explore`, `eval` and `check`."""

    run_dir: Annotated[str, Anchored(absolute)]
    """The run folder, which holds the metrics, samples, checkpoints and final model. If it already holds a run, that
    run is resumed."""

    seed: NonNegativeInt = 0
    """The seed for the order of the prompts and for sampling each response."""

    insecure: bool = False
    """Allow listening beyond loopback without a token in TANDEM_TOKEN."""

    model: ModelSettings
    data: DataSettings = Field(default_factory=DataSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    buffer: BufferSettings = Field(default_factory=BufferSettings)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    server: ServerSettings = Field(default_factory=ServerSettings)
    models: dict[Name, FrozenModel] = Field(default_factory=dict)
    """Frozen models by name, such as a teacher or a judge. Each is a section `[models.NAME]`. By default none."""

    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    trainer: TrainerSettings = Field(default_factory=TrainerSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    weights: WeightSettings = Field(default_factory=WeightSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)

    @property
    def checkpoint_folder(self) -> str:
        """The path or URL of the folder that has one checkpoint for each saved step."""
        return self.trainer.checkpoint_dir or f"{self.run_dir}/checkpoints"

    @property
    def truncation(self) -> Truncation:
        """The top-p and top-k that training samples with."""
        return Truncation.of(self.rollout.top_p, self.rollout.top_k)

    def server_groups(self, policy: bool = True) -> dict[str, ServerGroup]:
        """Return the groups of servers to start here, with the settings filled in that follow from the rest of the run.

        Without `policy`, this returns only the servers of frozen models.
        """
        groups = self.server.all_groups() if policy else {}
        for group in groups.values():
            if self.weights.dtype == "float32":
                group.engine_args = _in_float32(group.engine_args)
            group.max_lora_rank = group.max_lora_rank or self.lora.rank
            group.quantization = group.quantization or self.weights.quantization
            group.report_kept_tokens = group.report_kept_tokens or self.truncation.is_on
        groups |= {name: model for name, model in self.models.items() if model.is_started}
        for name, group in groups.items():
            if name in self.models or not self.rollout.routing_replay:
                engine_args = {"enable_return_routed_experts": False} | group.engine_args
                groups[name] = group.model_copy(update={"engine_args": engine_args})
        return groups


def _in_float32(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """Make vLLM compute in float32. In any other dtype it would round each version, and sample off-policy."""
    if engine_args.get("dtype", "float32") not in ("float32", "float"):
        raise UserError(
            f'weights.dtype = "float32" needs servers that compute in float32, but their engine_args have '
            f'dtype = "{engine_args["dtype"]}". Remove one of the two settings.'
        )
    return {**engine_args, "dtype": "float32"}


def subsections(section: type[Section]) -> dict[str, type[Section]]:
    """Return the fields that are sections themselves, such as `trainer.mesh`."""
    kinds = {name: field.annotation for name, field in section.model_fields.items()}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}


def named_sections(section: type[Section]) -> dict[str, type[Section]]:
    """Return the fields that hold sections under names that the user chooses, such as `data.sets`."""
    annotations = {name: field.annotation for name, field in section.model_fields.items()}
    kinds = {name: get_args(each)[-1] for name, each in annotations.items() if get_origin(each) is dict}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}


def setting_names(section: type[Section], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every setting and every subsection."""
    yield from (prefix + name for name in section.model_fields)
    for name, subsection in subsections(section).items():
        yield from setting_names(subsection, f"{prefix}{name}.")


def _has_path(value: Any, marker: Anchored) -> bool:
    if isinstance(value, str) and names_object(value):
        return False
    return isinstance(value, marker.takes) and bool(value)


def _resolve_paths(section: type[Section], values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Make the paths in `values` absolute, taking relative ones to start at `base`.

    An absent section becomes an empty one, so that an error names the missing key and not just its section.
    """
    resolved = dict(values)
    for name, subsection in subsections(section).items():
        if isinstance(values.get(name, {}), Mapping):
            resolved[name] = _resolve_paths(subsection, values.get(name, {}), base)
    for name, kind in named_sections(section).items():
        if isinstance(values.get(name), Mapping):
            resolved[name] = {
                key: _resolve_paths(kind, value, base) if isinstance(value, Mapping) else value
                for key, value in values[name].items()
            }
    for name, field in section.model_fields.items():
        for marker in field.metadata:
            if isinstance(marker, Anchored) and _has_path(values.get(name), marker):
                resolved[name] = marker.resolve(values[name], base)
    return resolved


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested settings. Where both have a value, `above` wins."""
    merged = {**below, **above}
    for name, value in above.items():
        if isinstance(value, Mapping) and name in below:
            if isinstance(below[name], Mapping):
                merged[name] = overlay(below[name], value)
            elif not value:
                merged[name] = below[name]  # The file has a plain value for a section, which validation reports.
    return merged


def _suggest_setting(location: Sequence[str], section: type[Section]) -> str:
    """Return a sentence that suggests a setting in place of the unknown one at `location`, or nothing."""
    *parents, key = location
    named_section = None
    if len(parents) == 3:  # Such as data.sets.NAME.
        named_section = named_sections(subsections(section)[parents[0]]).get(parents[1])
    elif len(parents) == 2:  # Such as models.NAME.
        named_section = named_sections(section).get(parents[0])
    if named_section:
        return suggestion(key, named_section.model_fields)
    known = list(setting_names(section))
    if in_other_sections := [name for name in known if name.rpartition(".")[2] == key]:
        return f" Did you mean {' or '.join(in_other_sections)}?"
    return suggestion(".".join(map(str, location)), known)


def _explain(problem: Any, section: type[Section]) -> str:
    """Turn one of pydantic's errors into a sentence."""
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        advice = suggest_our_name(name, problem["input"]) or _suggest_setting(problem["loc"], section)
        return f"{name} is not a setting.{advice}"
    if problem["type"] == "missing":
        return f"{name} is required."
    value = "" if isinstance(problem["input"], Mapping) else f" = {redact(problem['input'])!r}"
    return f"{name}{value}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."


def validate(section: type[S], values: Mapping[str, Any]) -> S:
    """Build `section` from `values`, or raise a `UserError` that explains every mistake in them."""
    remember_secrets(values)
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise UserError(" ".join(_explain(problem, section) for problem in error.errors())) from None


def _check_secrets_present(values: Mapping[str, Any]) -> None:
    """Refuse a setting that has REDACTED in place of a secret, as a run folder's config.toml does.

    The word is allowed elsewhere, such as in a prompt. To tell the two apart, this replaces it and redacts again.
    """
    filled = json.loads(json.dumps(values, default=str).replace(HIDDEN, "anything"))
    hidden_again = by_dotted_name(redact_settings(filled))
    for name, value in by_dotted_name(values).items():
        if not isinstance(value, Mapping) and HIDDEN in str(value) and HIDDEN in str(hidden_again.get(name)):
            raise UserError(f"{name} holds a secret that was left out when the file was saved. Give it again.")


def read_settings(path: Path) -> dict[str, Any]:
    """Return the tables of a TOML file, unchecked."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from None


def load_config(path: Path, flags: Mapping[str, Any]) -> RunConfig:
    """Load and check a run's settings. Paths in the file are relative to it, and in flags to the working folder."""
    return build_config(read_settings(path), path.absolute().parent, flags)


def build_config(written: Mapping[str, Any], base: Path, flags: Mapping[str, Any]) -> RunConfig:
    """Lay `flags` over the `written` settings, whose paths are relative to `base`, and check the result."""
    written = _resolve_paths(RunConfig, written, base)
    flags = _resolve_paths(RunConfig, flags, Path.cwd())
    merged = overlay(written, flags)
    _check_secrets_present(merged)
    config = validate(RunConfig, merged)
    check_flags_apply(written, flags, merged)
    _check_servers(config)
    return config


def _check_servers(config: RunConfig) -> None:
    """Refuse settings about servers that contradict each other across sections."""
    if config.rollout.publish_only and not config.rollout.servers:
        raise UserError("rollout.publish_only needs an endpoint in rollout.servers.")
    for name, model in config.models.items():
        if config.rollout.publish_only and not (model.url or model.servers):
            raise UserError(f"With rollout.publish_only no server joins. Give models.{name} servers or a url.")
        if name in config.server.all_groups():
            raise UserError(f"{name} names both a frozen model and a group of servers.")
    config.server_groups()  # This raises if the servers' dtype contradicts weights.dtype.
