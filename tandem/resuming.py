"""Makes sure that a checkpoint belongs to the run that is about to go on from it."""

from bridge.architecture import read_architecture
from bridge.convert.checkpoint import Checkpoint
from bridge.errors import UserError
from rollout.exchange import Bookmark
from tandem.inputs import Inputs

ADAPTER_FIELDS = {"r": "lora.rank", "lora_alpha": "lora.alpha", "target_modules": "lora.targets"}


def check_resumable(saved: Checkpoint, inputs: Inputs, with_tasks: bool) -> Bookmark:
    def refuse(difference: str) -> UserError:
        return UserError(f"{saved.path} is a checkpoint of a run with {difference}. Use a new run_dir.")

    path, then, now = inputs.config.model.path, read_architecture(saved.config), inputs.architecture
    for field in (field for field, value in then if value != getattr(now, field)):
        raise refuse(f"another model: it has {field} = {getattr(then, field)}, and {path} has {getattr(now, field)}")
    for part in (part for part, digest in saved.info.source.items() if digest != inputs.fingerprint.get(part)):
        raise refuse(f"another model: the {part} of {path} are not those that it started from")
    earlier, later = (adapter.config if adapter else {"r": 0} for adapter in (saved.info.adapter, inputs.adapter))
    for field, setting in ADAPTER_FIELDS.items():
        if earlier.get(field) != later.get(field):
            raise refuse(f"{setting} = {earlier.get(field)}, not {later.get(field)}")
    bookmark = Bookmark.model_validate(saved.info.experience)
    if with_tasks:
        inputs.mixture.check_unchanged(bookmark.position.feed.tasks)
    return bookmark
