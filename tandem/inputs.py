"""What a command reads before any weights load. Each part is read when first asked for, and reports its mistakes."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from bridge.architecture import read_architecture
from bridge.errors import UserError
from bridge.huggingface import CHAT_TEMPLATE, ModelFolder, read_companions
from rollout.args import Args
from rollout.data.prompts import load_tokenizer, read_template
from rollout.data.sets import Mixture, PromptSet
from rollout.evaluation import Evaluator
from rollout.explorer import Explorer, Position
from rollout.hooks import check_plugins
from rollout.validation import Bound, Limits
from tandem.config import RunConfig

log = logging.getLogger(__name__)


class Inputs:
    def __init__(self, config: RunConfig, with_weights: bool = True) -> None:
        self.config = config
        self.model = ModelFolder(config.model.path, with_weights)
        self.architecture = read_architecture(self.model.config)
        context = config.server.max_model_len or self.architecture.max_position_embeddings
        self.limits = Limits(self.architecture.vocab_size, min(context, config.rollout.max_total_tokens or context))

    def read(self, tasks: bool) -> None:
        """Bring out the mistakes in the plugins, and in the training tasks, now."""
        _ = self.mixture if tasks else self.args

    @cached_property
    def files(self) -> dict[str, bytes]:
        """What goes beside the weights in a checkpoint or an export."""
        template = read_template(self.config.model)
        return read_companions(self.model.path) | ({CHAT_TEMPLATE: template.encode()} if template else {})

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What makes samples this run's. It is the same on every machine, wherever the files are kept."""
        config, norms = self.config, sorted(name for name, shape in self.model.shapes.items() if len(shape) == 1)
        bits = [self.files.get("tokenizer.json", b""), *(self.model.read(name).tobytes() for name in norms)]
        return {
            "model": xxh3_64_hexdigest(b"".join(bits)),
            "seed": config.seed,
            "tasks": [Path(str(each.path)).name for each in config.data.all_sets().values()],
            "reward": Path(config.rollout.custom_rm_path or config.rollout.rm_type or "").name,
            "rollout.temperature": config.rollout.temperature,
        }

    @cached_property
    def args(self) -> Args:
        config = self.config
        args = Args(
            **dict(config.rollout) | {"max_total_tokens": self.limits.context},
            seed=config.seed,
            run_dir=config.run_dir,
            apply_chat_template=config.data.apply_chat_template is not False,
            chat_template_kwargs=config.model.chat_template_kwargs,
        )
        sets = [*config.data.all_sets().values(), *config.eval.all_sets(config.data).values()]
        check_plugins(args, sets)
        if any(each.rm_type and (each.custom_rm_path or args.custom_rm_path) for each in sets):
            log.warning("A task set's rm_type only reaches metadata, because a custom_rm_path comes before it.")
        args.tokenizer = load_tokenizer(self.model.path, config.model)
        return args

    @cached_property
    def mixture(self) -> Mixture:
        data, rollout = self.config.data, self.config.rollout
        if not (data.all_sets() or rollout.data_source_path or rollout.rollout_function_path):
            raise UserError("data.path is required.")
        sets = [PromptSet(name, settings, self.args, "train") for name, settings in data.all_sets().items()]
        if rollout.n_samples_per_prompt == 1 and not rollout.custom_reward_post_process_path:
            log.warning("With rollout.n_samples_per_prompt = 1 every advantage is zero, and nothing is learnt.")
        return Mixture(sets, self.args.n_samples_per_prompt, data.shuffle, self.config.seed)

    @cached_property
    def evaluator(self) -> Evaluator:
        named = self.config.eval.all_sets(self.config.data)
        return Evaluator(self.args, [PromptSet(name, settings, self.args, "test") for name, settings in named.items()])

    @cached_property
    def steps(self) -> int:
        trainer, size = self.config.trainer, self.config.rollout.prompts_per_step
        if trainer.steps:
            return trainer.steps
        if self.config.rollout.data_source_path or not self.mixture.sets:
            raise UserError("trainer.steps is required, since a plugin's prompts cannot be counted.")
        if (tasks := trainer.epochs * self.mixture.rows) < size:
            raise UserError(f"{tasks} tasks do not fill a step of {size}. Raise trainer.epochs, or set trainer.steps.")
        return tasks // size

    def explorer_at(self, position: Position, bound: Bound | None) -> Explorer:
        return Explorer(self.args, self.mixture, self.limits, position, bound)
