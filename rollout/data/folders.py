"""Chooses the files of one split in a folder or a glob, and reports every file that it leaves out."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from bridge.errors import UserError, some_of
from rollout.data.files import reader_of
from rollout.data.settings import SetSettings

log = logging.getLogger(__name__)

HELD_OUT = (
    "test",
    "validation",
    "valid",
    "val",
    "dev",
    "eval",
    "testing",
    "testset",
    "evaluation",
    "holdout",
    "heldout",
)
SPLITS = (*HELD_OUT, "train")
NOTES = re.compile(r"(readme|licen[cs]e)\b.*", re.IGNORECASE)


@contextmanager
def without_notices() -> Iterator[None]:
    """Do not report the files that are left out during the block."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(h[eo]ld)[ _-]out", r"\1out", name.lower()))


def pick_split(splits: Iterable[object], settings: SetSettings, default: str) -> str:
    """Choose among a data set's splits: the one that the settings name, else its only one, else `default`."""
    names = [str(name) for name in splits]
    # Many held-out sets call their only split "train", so evaluation takes any only split. Training takes one with a
    # held-out name only if the settings ask for it.
    takes_only_split = len(names) == 1 and (default != "train" or set(_words(names[0])).isdisjoint(HELD_OUT))
    wanted = settings.split or (names[0] if takes_only_split else default)
    if wanted not in names:
        raise UserError(f"{settings.path} has no split {wanted!r}. Set split to one of {some_of(names, 20)}.")
    return wanted


def check_only_split(path: Path, settings: SetSettings) -> None:
    """Refuse a `split` for a path that has no splits, unless its name or its folder's name is that split.

    Ignoring the setting could evaluate a model on the tasks that it trains on.
    """
    split = settings.split
    if not split or split == path.absolute().parent.name:
        return
    if not re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", path.name, re.IGNORECASE):
        raise UserError(
            f"split is {split!r}, but {path} has no splits and all of it would be read. "
            'Save each split as a file of its own, or set split to "" to read it all.'
        )


def _files(folder: Path, seen: list[Path]) -> Iterator[Path]:
    """Yield all files below `folder` that are not hidden. Links are followed, except into folders already `seen`."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif not (path.is_symlink() and any(path.resolve().is_relative_to(other) for other in seen)):
            if path.is_symlink():
                seen.append(path.resolve())
            yield from _files(path, seen)


def _whole_names(file: Path) -> set[str]:
    """Return the file and folder names in the path that are one word, ignoring suffixes and shard numbers."""
    parts = ([word for word in _words(part.partition(".")[0]) if word != "of"] for part in file.parts)
    return {words[0] for words in parts if len(words) == 1}


def _split_of(file: Path, asked: str | None) -> str:
    """Return the split that the path names, or "all" if it names none.

    A whole name counts for more than a word within one, so `train/code_eval.jsonl` is in train.
    """
    splits = [asked, *HELD_OUT, "train"]
    whole = _whole_names(file)
    if whole.intersection(HELD_OUT):
        splits = [split for split in splits if split != "train"]
    elif "train" in whole:
        splits = [split for split in splits if split not in HELD_OUT]
    words = _words(str(file))
    return next((split for split in splits if split and split in words), "all")


def _splits_by_name(folder: Path, files: Sequence[Path], asked: str | None) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in filter(reader_of, files):
        splits.setdefault(_split_of(file.relative_to(folder), asked), []).append(file)
    if not splits:
        raise UserError(f"{folder} holds no task files.")
    if "all" in splits and len(splits) > 1:
        named = next(files[0] for name, files in splits.items() if name != "all")
        raise UserError(f"{named} is named for a split, and {splits['all'][0]} is not. Rename one, or give a file.")
    return splits


def _of_subset(folder: Path, files: Sequence[Path], settings: SetSettings) -> list[Path]:
    """Return the files whose path has the subset's name, or all files if they are named only for their splits."""
    paths = {file: file.relative_to(folder) for file in files if reader_of(file)}
    name = re.escape(str(settings.subset))
    # Only whole names match, so that "algebra" does not include "linear_algebra".
    for pattern in (rf"(?:^|/){name}[/.]", rf"(?:^|/){name}[_-](?:{'|'.join(SPLITS)})(?![a-z])"):
        if found := [file for file, path in paths.items() if re.search(pattern, path.as_posix(), re.IGNORECASE)]:
            return found
    if all(set(_words(str(path).partition(".")[0])) <= {*SPLITS, "data", "of"} for path in paths.values()):
        return list(files)
    raise UserError(
        f"{folder} has no subset {settings.subset!r}: no file or folder in it has that name. It holds "
        f'{some_of(map(str, paths.values()))}. Set subset to one of their names, or to "" to read them all.'
    )


def has_card(folder: Path) -> bool:
    """Return whether the folder's README is a data set card that lists the files of each subset and split."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"---.*\nconfigs:", card.read_bytes(), re.DOTALL))


def files_of_split(
    folder: Path, settings: SetSettings, default_split: str, card: Mapping[str, Sequence[str]] | None
) -> list[Path]:
    """Return the files to read. `card` has each split's files, if the folder's README lists them."""
    files = [file for file in _files(folder, [folder.resolve()]) if reader_of(file) or not NOTES.fullmatch(file.name)]
    if settings.subset and not card:
        files = _of_subset(folder, files, settings)
    splits = card or _splits_by_name(folder, files, settings.split)
    split = pick_split(splits, settings, default_split)
    chosen = [Path(file) for file in splits[split]]

    read = {file.resolve() for file in chosen}
    if left_out := [file.relative_to(folder) for file in files if file.resolve() not in read]:
        why = (
            "its README does not list them here" if card else "they are named for another split, or are not task files"
        )
        # Leaving out `test.jsonl` surprises nobody, but leaving out `code_eval.jsonl` may.
        surprising = [file for file in left_out if _whole_names(file).isdisjoint(splits) or not reader_of(file)]
        names = some_of(map(str, dict.fromkeys([*surprising, *left_out])), 20)
        log.log(logging.WARNING if surprising else logging.INFO, "Not reading %s in %s: %s.", names, folder, why)
    if default_split == "train" and not settings.split and not card:
        doubtful = [file for file in chosen if set(_words(str(file.relative_to(folder)))).intersection(HELD_OUT)]
        if doubtful:
            names = some_of(map(str, doubtful))
            log.warning("Training on %s, since its path says train. Move it if it is held out.", names)
    return chosen


def files_of_glob(folder: Path, pattern: str, settings: SetSettings, default_split: str) -> list[Path]:
    """Return the task files that `pattern` matches in `folder`, sorted by name."""
    # Unlike `Path.glob`, this leaves out hidden files, as a shell does.
    matches = sorted(map(Path, glob.glob(pattern, root_dir=folder, recursive=True)))  # noqa: PTH207
    names = [name for name in matches if reader_of(name) and not (folder / name).is_dir()]
    if not names:
        has_folder = any((folder / name).is_dir() for name in matches)
        advice = " To read the files in the folders that it matches, add /* to it." if has_folder else ""
        raise UserError(f"{settings.path} matches no task files.{advice}")
    covered = {*names, *(parent for name in names for parent in name.parents)}
    if left_out := [str(name) for name in matches if name not in covered and not NOTES.fullmatch(name.name)]:
        log.warning("Not reading %s in %s: they are not task files.", some_of(left_out, 20), folder)

    files: dict[Path, Path] = {}  # By their targets, so that a file with a link to it is read once.
    for name in _of_wanted_split(folder, names, settings, default_split):
        if not (folder / name).exists():
            raise UserError(f"Cannot read the tasks in {folder / name}: it is a broken link.")
        files.setdefault((folder / name).resolve(), folder / name)
    return list(files.values())


def _of_wanted_split(folder: Path, names: list[Path], settings: SetSettings, default_split: str) -> list[Path]:
    """Keep the matches of `settings.split`. If it is unset, refuse a glob that would let held-out tasks be trained on.

    `names` are relative to `folder`. A `split` of "" keeps them all.
    """
    by_split: dict[str, list[Path]] = {}
    for name in names:
        by_split.setdefault(_split_of(name, settings.split), []).append(name)
    if settings.split:
        if list(by_split) == ["all"] and folder.absolute().name == settings.split:
            return names
        return by_split[pick_split(by_split, settings, default_split)]
    if settings.split is None:
        advice = 'Narrow the glob, set split to the split that you want, or set it to "" to read every match.'
        held_out = [str(name) for split in HELD_OUT for name in by_split.get(split, ())]
        if default_split == "train" and held_out:
            raise UserError(f"{settings.path} would train on {some_of(held_out)}, named as held out. {advice}")
        if default_split != "train" and "train" in by_split and len(by_split) > 1:
            training = some_of(map(str, by_split["train"]))
            raise UserError(f"{settings.path} would evaluate on {training}, named for training. {advice}")
    return names
