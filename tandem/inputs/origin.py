"""Finds what `model.path` holds, and turns it into a HuggingFace model and perhaps a LoRA adapter to continue.

Servers load only HuggingFace folders, so a checkpoint is converted into `initial/` in the run folder. The run keeps
that copy, and can resume after the checkpoint has been pruned. Nothing here imports JAX.
"""

import atexit
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from bridge.convert.merging import MAX_SHARE_LOST, share_lost_by_merging
from bridge.errors import UserError
from bridge.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_WEIGHTS, base_name, companions_with, find_adapter
from bridge.hf.export import atomic_folder
from bridge.hf.fp8 import config_for
from bridge.hf.lora import check_is_lora, rank_and_scale, targeted_projections
from bridge.hf.model_folder import CONFIG, INDEX, ModelFolder, read_companions, read_json, write_companions
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules
from tandem.config import RunConfig
from trainer_jax.settings import MAX_RANK

log = logging.getLogger(__name__)

INITIAL = "initial"
CHECKPOINT_RECORD = "tandem/metadata"
# A file in a converted folder, which identifies what it was converted from.
SOURCE = ".source"


class Origin(NamedTuple):
    """What a run starts from."""

    name: str
    """The folder or hub name of the whole model, for an adapter's config and for starting servers."""
    folder: ModelFolder
    adapter: Path | None = None
    """The folder of the adapter that training continues. It is None if its weights have not been fetched."""


class _Source(NamedTuple):
    """What `model.path` holds, as far as its small files tell."""

    path: str
    """A HuggingFace model, a PEFT adapter or one checkpoint."""
    is_checkpoint: bool = False
    adapter_config: dict[str, Any] | None = None


def open_origin(config: RunConfig, with_weights: bool) -> Origin:
    """Open `model.path`, and fill in `config.lora` if it is an adapter.

    Without `with_weights`, no weights are downloaded or converted, and nothing is written to the run folder.
    """
    source = _find_source(config)
    _inherit(config, source)
    if source.is_checkpoint and with_weights:
        log.info("Starting from %s.", source.path)
        copy = _convert(source.path, _copy_of(config, config.model.path), _identity_of(Path(source.path)))
        source = source._replace(path=str(copy), is_checkpoint=False)
    if source.adapter_config:
        return _open_adapter(config, source, with_weights)
    folder = ModelFolder(_base_of(config, source), with_weights)
    if source.is_checkpoint:
        folder.config = config_for(folder.config, None)  # A checkpoint's weights are never quantized.
    return Origin(source.path, folder)


def check_is_not_own_output(config: RunConfig) -> None:
    """Refuse to train from the run's own folder, export or checkpoint, which the run would resume and overwrite."""
    path = Path(config.model.path).resolve()
    run, checkpoints = Path(config.run_dir).resolve(), Path(config.checkpoint_folder).resolve()
    holds_checkpoints = path in (run, checkpoints) and not (path / CONFIG).exists()
    is_checkpoint = path.parent == checkpoints and path.name.isdecimal()
    if path.exists() and (holds_checkpoints or is_checkpoint or path == run / "model"):
        raise UserError(
            f"model.path is {config.model.path}, which this run writes itself. To start another run from it, use a "
            "new run_dir. To resume this one, give the model that it began with."
        )


def check_copy_is_current(config: RunConfig) -> None:
    """Refuse to start at step 0 from a kept copy of a checkpoint, if `model.path` holds another checkpoint by now."""
    if not (copy := _kept_copy(config)):
        return
    try:
        newest = _newest_weights(Path(config.model.path))
        is_current = (copy / SOURCE).read_text() == _identity_of(newest)
    except (UserError, OSError):  # The checkpoint is gone, which is what the copy is kept for.
        return
    if not is_current:
        raise UserError(
            f"{config.run_dir} would start again from its copy of an earlier checkpoint, but model.path now gives "
            f"{newest}. To start from that, remove {copy} or use a new run_dir."
        )


def _identity_of(checkpoint: Path) -> str:
    return f"{checkpoint} {(checkpoint / CHECKPOINT_RECORD).stat().st_mtime_ns}"


def _base_of(config: RunConfig, source: _Source) -> str:
    if source.adapter_config:
        return config.lora.base or base_name(config.model.path, source.adapter_config, "Set lora.base")
    return f"{source.path}/huggingface" if source.is_checkpoint else source.path


def _find_source(config: RunConfig) -> _Source:
    name = str(_kept_copy(config) or config.model.path)
    if "://" in name:
        raise UserError(f"model.path cannot be the URL {name}. Fetch it with `tandem convert-checkpoint` first.")
    adapter = find_adapter(name, with_weights=False)
    if not adapter and Path(name).is_dir() and not Path(name, CONFIG).exists():
        name = str(_newest_weights(Path(name)))
        adapter = find_adapter(name, with_weights=False)
    if adapter:
        adapter_config = read_json(adapter / ADAPTER_CONFIG)
        check_is_lora(name, adapter_config)
        return _Source(name, adapter_config=adapter_config)
    if Path(name, CHECKPOINT_RECORD).exists():
        saved_adapter = read_json(Path(name, CHECKPOINT_RECORD)).get("adapter")
        return _Source(name, is_checkpoint=True, adapter_config=saved_adapter[0] if saved_adapter else None)
    return _Source(name)


def _newest_weights(folder: Path) -> Path:
    """Return the checkpoint that `folder` is, or the newest one in it. A run without any stands for its export."""
    if (folder / CHECKPOINT_RECORD).exists():
        return folder
    is_run = (folder / "run.json").exists()
    places = [folder / "checkpoints"] if is_run else [folder / "checkpoints", folder]
    if is_run and (elsewhere := _saved_setting(folder, "trainer", "checkpoint_dir")):
        places = [Path(elsewhere)]
    if steps := [path for place in places for path in place.glob("[0-9]*") if path.name.isdecimal()]:
        newest = max(steps, key=lambda path: int(path.name))
        if not (newest / CHECKPOINT_RECORD).exists():
            raise UserError(
                f"{newest} has no {CHECKPOINT_RECORD}, so it is damaged or is not one of Tandem's checkpoints. "
                "Give model.path another step, or convert it with `tandem convert-checkpoint`."
            )
        return newest
    if not is_run:
        raise UserError(
            f"{folder} is not a HuggingFace model folder: it has no {CONFIG}. "
            "Nor is it a PEFT adapter, a run folder or one of Tandem's checkpoints."
        )
    if read_json(folder / "run.json").get("exported_step") and (folder / "model").is_dir():
        return folder / "model"
    raise UserError(f"The run {folder} has no checkpoint on this machine, and no exported model.")


def _saved_setting(run: Path, section: str, name: str) -> str:
    """Return a setting from a run folder's config.toml, or an empty string if it is not there."""
    try:
        return str(tomllib.loads((run / "config.toml").read_text(encoding="utf-8-sig"))[section][name])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _copy_of(config: RunConfig, key: str) -> Path:
    return Path(config.run_dir, INITIAL, xxh3_64_hexdigest(key.encode()))


def _kept_copy(config: RunConfig) -> Path | None:
    """Return the converted checkpoint that the run in `run_dir` has started from, if `model.path` still names it."""
    started_from = _saved_setting(Path(config.run_dir), "model", "path")
    if not (started_from and _copy_of(config, started_from).is_dir()):
        return None
    # A relative path is made absolute only if it exists, so that of a pruned checkpoint has stayed as it was written.
    given = Path(config.model.path)
    last_parts = tuple(part for part in given.parts if part not in ("..", "~"))
    if not given.exists() and Path(started_from).parts[-len(last_parts) :] == last_parts:
        config.model.path = started_from
    return _copy_of(config, started_from) if config.model.path == started_from else None


def _inherit(config: RunConfig, source: _Source) -> None:
    lora, adapter, name = config.lora, source.adapter_config, config.model.path
    if not adapter:
        if lora.base:
            raise UserError(f"lora.base names the base of an adapter, but {name} is a whole model. Remove the setting.")
        return
    given = set(lora.model_fields_set)
    if "rank" in given and not lora.rank:
        return
    model = read_architecture(ModelFolder(_base_of(config, source), with_weights=False).config)
    rank = max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()])
    targets = targeted_projections(adapter, model)
    merge_instead = "set lora.rank = 0 to merge it and train the whole model"
    if rank > MAX_RANK or not targets:
        reason = f"has the rank {rank}, which is over {MAX_RANK}" if targets else "adapts no projection that Tandem can"
        raise UserError(f"The adapter {name} {reason}. It cannot be continued, so {merge_instead}.")
    if "rank" in given and lora.rank < rank:
        raise UserError(f"lora.rank = {lora.rank} is below the rank {rank} of {name}. Remove it, or {merge_instead}.")
    left_out = set(adapted_modules(model, targets)) - set(adapted_modules(model, lora.targets))
    if left_out:
        raise UserError(f"lora.targets leaves out {', '.join(sorted(left_out))}, which {name} adapts. Remove it.")

    if "rank" not in given:
        lora.rank = rank
    if "alpha" not in given:
        _, scale = rank_and_scale(adapter)
        lora.alpha = round(scale * lora.rank, 10)
    if "targets" not in given:
        lora.targets = targets


def _open_adapter(config: RunConfig, source: _Source, with_weights: bool) -> Origin:
    base = _base_of(config, source)
    folder = Path(source.path, "huggingface") if source.is_checkpoint else find_adapter(source.path, with_weights)
    assert folder
    if with_weights and not config.lora.rank:
        files = (folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS)
        digests = [xxh3_64_hexdigest(file.read_bytes()) for file in files if file.exists()]
        flags = [f"--merge={base}", *(["--dtype=float32"] if config.weights.dtype == "float32" else [])]
        identity = " ".join([*flags, *digests])
        is_new = not _copy_of(config, identity).exists()
        merged = _convert(str(folder), _copy_of(config, identity), identity, *flags)
        if is_new and config.weights.dtype != "float32":
            _warn_of_rounding(folder, base, config.weights.dtype)
        return Origin(str(merged), ModelFolder(merged))
    model = _with_tokenizer_of(folder, ModelFolder(base, with_weights), config if with_weights else None)
    if not config.lora.rank:
        model.config = config_for(model.config, None)  # A merged model's weights are not quantized.
        return Origin(base, model)
    is_fetched = with_weights or any((folder / name).exists() for name in (ADAPTER_WEIGHTS, PICKLED_WEIGHTS))
    return Origin(base, model, folder if is_fetched else None)


def _warn_of_rounding(adapter: Path, base: str, dtype: str) -> None:
    if (lost := share_lost_by_merging(adapter, base, dtype)) > MAX_SHARE_LOST:
        log.warning(
            f"The run computes with the merged model in {dtype}, and that rounding loses {lost:.0%} of the adapter's "
            'change. To keep it, set weights.dtype = "float32", or remove lora.rank to go on training the adapter.'
        )


def _with_tokenizer_of(adapter: Path, base: ModelFolder, config: RunConfig | None) -> ModelFolder:
    """Return the base with the adapter's tokenizer and chat template, as a folder of links to the base's weights.

    That folder is in the run folder of `config`, or else it is temporary.
    """
    files = companions_with(adapter, base.path)
    if files == read_companions(base.path):
        return base
    if config:
        digests = [f"{name} {xxh3_64_hexdigest(content)}" for name, content in sorted(files.items())]
        weights = sorted(path.name for path in base.path.glob("*.safetensors"))
        target = _copy_of(config, " ".join([str(base.path.resolve()), *weights, *digests]))
    else:
        target = Path(tempfile.mkdtemp(prefix="tandem-model-"), "model")
        atexit.register(shutil.rmtree, target.parent, ignore_errors=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            with atomic_folder(target) as path:
                path.mkdir()
                write_companions(path, files)
                for file in (*base.path.glob("*.safetensors"), *base.path.glob(INDEX)):
                    (path / file.name).symlink_to(file.absolute())
    return ModelFolder(target)


def _convert(source: str, target: Path, identity: str, *flags: str) -> Path:
    """Run `tandem convert-checkpoint`, unless `target` already holds its result for the source with this `identity`.

    It runs in a process of its own, because Orbax starts JAX, which would take this machine's accelerators.
    """
    with FileLock(f"{target}.lock"):  # A trainer's other hosts and an explorer may share the run folder.
        if (target / SOURCE).exists() and (target / SOURCE).read_text() == identity:
            return target
        with atomic_folder(target) as path:
            command = [sys.executable, "-P", "-m", "tandem", "convert-checkpoint", source, str(path), *flags]
            environment = os.environ | {"JAX_PLATFORMS": "cpu"}
            result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            if result.returncode:
                cause = result.stderr.strip().rpartition("\n")[2].removeprefix("tandem: ")
                raise UserError(
                    f"Cannot start from {source}. {cause or f'Its converter ended with {result.returncode}.'}"
                )
            (path / SOURCE).write_text(identity)
    return target
