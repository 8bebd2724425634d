"""Defines `Args`, the first argument of every plugin."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from rollout.client.http_engine import HttpEngine
from rollout.client.pool import ServerPool
from rollout.kept_tokens import Truncation
from rollout.server.settings import FrozenModel
from rollout.settings import GatewaySettings, RolloutSettings

# slime's names for the fields of `Args`.
SLIME_NAMES = {
    "rollout_batch_size": "prompts_per_step",
    "rollout_max_response_len": "max_new_tokens",
    "rollout_max_context_len": "max_total_tokens",
    "rollout_temperature": "temperature",
    "rollout_seed": "seed",
    "apply_chat_template_kwargs": "chat_template_kwargs",
    "save": "run_dir",
}
# slime's sampling settings that Tandem lacks, with the values that turn them off.
SLIME_CONSTANTS = {"rollout_stop": None, "rollout_stop_token_ids": None}


class RunKey:
    """Identifies one `Args` and its copies.

    Modules that keep something for each run use it as a weak key, so that two runs in one process share nothing.
    """


class Args(RolloutSettings):
    """The `[rollout]` settings, plus what a plugin needs to generate: the tokenizer and the servers.

    Every field has a default, so a plugin's tests can build one from a few keywords. As in slime, a plugin may add
    attributes of its own. The keys of `plugin_options` and slime's names for the settings are attributes too.
    """

    tokenizer: Any = None
    """The policy's HuggingFace tokenizer."""

    tokenizers: dict[str, Any] = Field(default_factory=dict)
    """The tokenizer of each frozen model that has a `path`, by the model's name."""

    servers: Any = ()
    """An object with `await generate(tokens, sampling_params)`. A list of addresses becomes a pool of those servers."""

    seed: int = 0
    """The run's seed."""

    run_dir: str | None = None
    """The run folder."""

    # `generate` and `generate_and_rm` need these four settings of other sections, and a plugin passes them only `args`.

    apply_chat_template: bool = True
    """The setting `data.apply_chat_template`."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The setting `model.chat_template_kwargs`."""

    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    """The `[gateway]` section."""

    insecure: bool = False
    """The setting `insecure`."""

    model_has_tower: bool = False
    """Whether the model has a vision or audio tower. Tandem gives it only text."""

    top_p_and_k: Truncation = Field(default_factory=lambda given: Truncation.of(given.get("top_p"), given.get("top_k")))
    """What training samples with, by the settings `top_p` and `top_k`. A plugin may use those names for itself."""

    slime_settings: dict[str, Any] = Field(default_factory=dict)
    """The settings of other sections, by the names that slime has for them."""

    columns: dict[str, list[str]] = Field(default_factory=dict)
    """The columns other than the prompt's, by the task set's name. Two sets of one name have those that they share."""

    label_columns: dict[str, list[str]] = Field(default_factory=dict)
    """The column that holds the label, by the task set's name. A training set and a held-out set may share a name."""

    _run_key: RunKey = PrivateAttr(default_factory=RunKey)

    if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt attribute.

        def __getattr__(self, name: str) -> Any:
            if name in SLIME_NAMES:
                return getattr(self, SLIME_NAMES[name])
            if not name.startswith("_"):
                fields = vars(self)
                for values in (fields.get("plugin_options", {}), fields.get("slime_settings", {}), SLIME_CONSTANTS):
                    if name in values:
                        return values[name]
                if name == "rollout_top_p":
                    return self.top_p_and_k.top_p
                if name == "rollout_top_k":
                    return self.top_p_and_k.top_k or -1
            return super().__getattr__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            name = SLIME_NAMES.get(name, name)
            if name in Args.model_fields or name.startswith("_") or hasattr(Args, name):
                super().__setattr__(name, value)
            else:
                vars(self)[name] = value

    def add_columns(self, task_set: str, columns: Iterable[str], label_key: str | None) -> None:
        """Record the columns of a task set, which a reward with TRL's parameters gets by name."""
        label = [] if label_key == "" else [label_key or "label"]
        own = {*columns, *label}
        self.columns = self.columns | {task_set: sorted(own.intersection(self.columns.get(task_set, own)))}
        self.label_columns = self.label_columns | {task_set: [*self.label_columns.get(task_set, []), *label]}

    @property
    def run_key(self) -> RunKey:
        return self._run_key

    @model_validator(mode="after")
    def _take_max_turns(self) -> Self:
        """slime's multi-turn plugins have an option of this name, which the setting for agents must not hide."""
        if not self.has_agent and self.max_turns == Args.model_fields["max_turns"].default:
            self.max_turns = self.plugin_options.get("max_turns", self.max_turns)
        return self

    @model_validator(mode="after")
    def _take_top_p_and_k(self) -> Self:
        """A plugin may have options of these names, as for a search tool, which the settings must not hide."""
        for name in {"top_p", "top_k"} & self.plugin_options.keys():
            setattr(self, name, self.plugin_options[name])
        return self

    @model_validator(mode="after")
    def _connect(self) -> Self:
        if isinstance(self.servers, Sequence):
            self.servers = connect_servers(self, {}, self.tokenizers | {None: self.tokenizer})
        return self


def connect_servers(
    settings: RolloutSettings, models: Mapping[str, FrozenModel], tokenizers: Mapping[str | None, Any] | None = None
) -> ServerPool:
    """Build `args.servers`: the pool of the policy's servers, which also reaches each of the frozen `models`.

    `tokenizers` has the frozen models' tokenizers by name, and the policy's under None.
    """
    timeout = settings.server_timeout
    pool = ServerPool(
        settings.servers, settings.publish_only, settings.max_total_tokens, settings.partial_rollout, timeout=timeout
    )
    pool.tokenizers = dict(tokenizers or {})
    for name, model in models.items():
        pool.frozen[name] = HttpEngine(name, model) if model.url else ServerPool(model.servers, timeout=timeout)
    return pool
