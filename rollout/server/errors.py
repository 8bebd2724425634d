"""The errors of a request that a server and its clients must both recognise."""

from bridge.errors import UserError

# The trailing metadata with which a server marks an INVALID_ARGUMENT status as caused by `ContextExceeded`.
PROMPT_TOO_LONG = ("tandem-reason", "prompt-too-long")
# The same for an UNAVAILABLE status, if the server was told to stop.
LEAVING = ("tandem-reason", "leaving")


class ContextExceeded(UserError):
    """A prompt leaves no room for a response within the server's `max_model_len`."""


class Unsupported(UserError):
    """This server's settings rule a request out, though another server could answer it."""
