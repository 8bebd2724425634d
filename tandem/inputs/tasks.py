"""Reads the training and held-out tasks, and works out how many steps a run has."""

import logging
from collections.abc import Sequence
from typing import Any

from bridge.errors import UserError
from rollout.args import Args
from rollout.data.locations import refuse_training_on_held_out_files
from rollout.data.sets import PromptSet, TaskMix
from rollout.episodes.teacher import TEACHER
from rollout.scheduling.evaluation import Evaluator
from tandem.config import RunConfig
from tandem.inputs.rollout_args import distills
from trainer_jax.rl.algorithms import BY_GROUP

log = logging.getLogger(__name__)


def read_tasks(config: RunConfig, args: Args) -> TaskMix:
    """Read and tokenize the training sets, and check that their samples will give the algorithm something to learn."""
    data, rollout = config.data, config.rollout
    if not (data.all_sets() or rollout.data_source_path or rollout.rollout_function_path):
        raise UserError("data.path is required.")
    refuse_training_on_held_out_files(config.data.all_sets().values(), config.eval.all_sets(config.data).values())
    sets = [PromptSet(name, settings, args, "train") for name, settings in data.all_sets().items()]
    _check_teacher(config)
    algorithm = config.algorithm.filled()
    compares_within_groups = algorithm.advantage in BY_GROUP and not rollout.custom_reward_post_process_path
    if rollout.n_samples_per_prompt == 1 and compares_within_groups and not algorithm.distill_weight:
        log.warning("With rollout.n_samples_per_prompt = 1 every advantage is zero, and nothing is learnt.")
    _warn_if_cut_short(config, args, sets, "rollout.max_new_tokens", rollout.max_new_tokens)
    return TaskMix(sets, args.n_samples_per_prompt, data, config.seed)


def _check_teacher(config: RunConfig) -> None:
    algorithm = config.algorithm.filled()
    if algorithm.teacher and TEACHER in config.models:
        raise UserError("Both algorithm.teacher and [models.teacher] name a teacher. Keep one.")
    if algorithm.distill_weight and not (distills(config) or config.rollout.has_custom_generation):
        raise UserError("Distilling needs [models.teacher], or in algorithm.teacher the address of its server.")
    if distills(config) and config.rollout.temperature != 1:
        log.warning("The teacher scores at temperature 1, so the student will match it only at rollout.temperature.")


def read_evaluator(config: RunConfig, args: Args) -> Evaluator:
    """Read and tokenize the held-out sets. The result is falsy if there is nothing to evaluate."""
    sets = [PromptSet(name, settings, args, "test") for name, settings in config.eval.all_sets(config.data).items()]
    for held_out in sets:
        if own_limit := held_out.settings.max_new_tokens:
            _warn_if_cut_short(config, args, [held_out], "The evaluation's max_new_tokens", own_limit)
        else:
            _warn_if_cut_short(config, args, [held_out], "In evaluations, rollout.max_new_tokens", args.max_new_tokens)
    return Evaluator(args, sets)


def _warn_if_cut_short(
    config: RunConfig, args: Args, sets: Sequence[PromptSet[Any]], setting: str, max_new_tokens: int
) -> None:
    """Warn if the context leaves fewer than `max_new_tokens` after the longest prompt of these sets."""
    context = args.max_total_tokens or 0
    longest = max(sets, key=lambda each: each.tasks.longest, default=None)
    prompt_tokens = longest.tasks.longest if longest else 0
    if prompt_tokens + max_new_tokens <= context:
        return
    after = f" after the longest prompt of the set {longest.name}, which has {prompt_tokens}" if longest else ""
    cause = _limiting_setting(config, context)
    log.warning(
        f"{setting} asks for {max_new_tokens} tokens, but the context of {context} ({cause}) "
        f"leaves only {context - prompt_tokens}{after}. A response is cut off where the context ends."
    )


def _limiting_setting(config: RunConfig, context: int) -> str:
    if config.rollout.max_total_tokens == context:
        return "rollout.max_total_tokens"
    if any(group.max_model_len == context for group in config.server.all_groups().values()):
        return "server.max_model_len"
    return "the model's max_position_embeddings"


def count_steps(config: RunConfig, tasks: TaskMix) -> int:
    """Return `trainer.steps`, or else the number of whole steps in `trainer.epochs`."""
    if config.trainer.steps:
        return config.trainer.steps
    if config.rollout.data_source_path or not tasks.sets:
        raise UserError("trainer.steps is required, since a plugin's prompts cannot be counted.")
    total, per_step = config.trainer.epochs * tasks.rows, config.rollout.prompts_per_step
    if total < per_step:
        raise UserError(f"{total} tasks do not fill a step of {per_step}. Raise trainer.epochs, or set trainer.steps.")
    return total // per_step
