"""How every package reports a mistake that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """The message names the cause. The command prints it with no traceback and exits with status 2."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, offering the known word nearest to `word`."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), n=1))


def some_of(items: Iterable[str], most: int = 5) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else 1
    return 2 if isinstance(error, UserError | OSError) else 130 if isinstance(error, KeyboardInterrupt) else 1
