"""Builds the `Args` that episodes and plugins receive, and checks the user's plugins."""

import logging
from typing import Any

from bridge.hf.model_folder import ModelFolder
from bridge.hf.tensor_names import has_tower
from rollout.args import Args, connect_servers
from rollout.data.prompts import load_tokenizer
from rollout.data.settings import SetSettings
from rollout.episodes.teacher import TEACHER
from rollout.plugins import check_signature, load_function
from rollout.processes.environment import bypass_proxy
from rollout.scheduling.hooks import check_plugins
from rollout.server.settings import FrozenModel
from rollout.settings import ModelSettings, RolloutSettings
from tandem.config import RunConfig
from tandem.inputs.model import CheckedModel
from tandem.inputs.slime_settings import slime_settings
from trainer_jax.rl.algorithms import is_plugin

log = logging.getLogger(__name__)


def _exempt_gateway_from_proxy(config: RunConfig) -> None:
    """Call this before importing any plugin, because an agent's file may create its HTTP client on import."""
    if config.rollout.has_agent:
        bypass_proxy(config.gateway.host)


def check_algorithm_plugins(config: RunConfig) -> None:
    """Import the user's advantage and loss functions, and check their signatures."""
    _exempt_gateway_from_proxy(config)
    for path, first_parameter in ((config.algorithm.advantage, "samples"), (config.algorithm.loss, "tokens")):
        if path and is_plugin(path):
            check_signature(path, load_function(path), first_parameter, "settings")


def _frozen_models(config: RunConfig) -> dict[str, FrozenModel]:
    """Return the frozen models by name. `algorithm.teacher` is short for the `servers` of `[models.teacher]`."""
    algorithm = config.algorithm.filled()
    if algorithm.distill_weight and algorithm.teacher:
        return config.models | {TEACHER: FrozenModel(servers=algorithm.teacher)}
    return config.models


def distills(config: RunConfig) -> bool:
    """Return whether each sample is scored by a teacher."""
    return bool(config.algorithm.filled().distill_weight) and TEACHER in _frozen_models(config)


def _rollout_settings(config: RunConfig, context: int) -> RolloutSettings:
    """Return `[rollout]`, with the values filled in that follow from the model and the algorithm."""
    rollout, algorithm = config.rollout, config.algorithm.filled()
    implied: dict[str, Any] = {"max_total_tokens": context}
    a_set_has_reward = any(each.rm_type or each.custom_rm_path for each in config.data.all_sets().values())
    if algorithm.advantage == "none" and not (rollout.has_reward or a_set_has_reward):
        implied["custom_rm_path"] = "rollout.episodes.teacher.no_reward"
    if algorithm.name == "dapo" and rollout.dynamic_sampling_filter_path is None:
        implied["dynamic_sampling_filter_path"] = "rollout.rewards_differ"
    return rollout.model_copy(update=implied)


def make_args(config: RunConfig, model: CheckedModel) -> Args:
    """Import and check the rollout plugins, load the tokenizers, and create the pool of servers."""
    _exempt_gateway_from_proxy(config)
    settings = _rollout_settings(config, model.limits.context)
    frozen_models = _frozen_models(config)
    args = Args(
        **dict(settings) | {"servers": connect_servers(settings, frozen_models)},
        seed=config.seed,
        run_dir=config.run_dir,
        apply_chat_template=config.data.apply_chat_template is not False,
        chat_template_kwargs=config.model.chat_template_kwargs,
        gateway=config.gateway,
        insecure=config.insecure,
        model_has_tower=has_tower(model.folder.config),
        slime_settings=slime_settings(config),
    )

    all_sets: list[SetSettings] = [*config.data.all_sets().values(), *config.eval.all_sets(config.data).values()]
    check_plugins(args, all_sets)
    if any(each.rm_type and (each.custom_rm_path or args.custom_rm_path) for each in all_sets):
        log.warning(
            "A custom_rm_path has precedence, so a task set's rm_type is only copied to each sample's metadata."
        )

    args.tokenizer = load_tokenizer(model.folder.path, config.model)
    for name, frozen in frozen_models.items():
        if frozen.path:
            folder = ModelFolder(frozen.path, with_weights=False)
            args.tokenizers[name] = load_tokenizer(folder.path, ModelSettings(path=frozen.path))
    args.servers.tokenizers = {None: args.tokenizer, **args.tokenizers}
    args.servers.router.expect(model.expected)
    if args.has_agent:
        from rollout.gateway.agents import check_agent  # It imports transformers, which takes seconds.

        check_agent(args)
    return args
