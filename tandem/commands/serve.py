"""`tandem serve`: run one vLLM server, which follows a trainer's weights or serves a frozen model."""

import json
import os
from argparse import Namespace
from typing import Any

from bridge.errors import UserError
from bridge.redaction import remember_secrets
from rollout.server.log_redaction import hide_in_output
from rollout.server.settings import ServeSettings
from tandem.config import validate
from tandem.doctor.host import require_host


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    from_variable = {} if arguments.settings_from is None else _read_settings(arguments.settings_from)
    settings = validate(ServeSettings, from_variable | flags)
    if arguments.MODEL is None and not settings.weights:
        raise UserError("Give MODEL, or a source to take the model from with --weights. See `tandem serve --help`.")
    hide_in_output(settings.model_dump())
    require_host(trainer=False, servers=[settings])
    from rollout.server.main import serve  # Only now, so that a mistake is reported without this slow import.

    serve(arguments.MODEL, settings)


def _read_settings(variable: str) -> dict[str, Any]:
    try:
        settings = json.loads(os.environ.get(variable, ""))
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise UserError(f"--settings-from names the environment variable {variable}, which must hold a JSON object.")
    remember_secrets(settings)
    return settings
