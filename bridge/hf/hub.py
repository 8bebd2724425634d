"""Downloads a model from the HuggingFace hub, and explains why that failed."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from bridge.errors import UserError

LOG_IN = "run `hf auth login` or set HF_TOKEN"


class _DelayedProgress(tqdm):
    """A progress bar that appears only after a second, so that a model in the cache shows none."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, delay=1, **options)


def download(model: str, patterns: list[str]) -> Path:
    """Fetch the model's files that match `patterns` into the hub's cache, and return their folder."""
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns, tqdm_class=_DelayedProgress))
    except errors.HFValidationError:
        raise UserError(f"The model folder {model} does not exist.") from None
    except errors.GatedRepoError:
        page = f"{constants.ENDPOINT}/{model}"
        raise UserError(f"The model {model} is gated. Ask for access at {page}, then {LOG_IN}.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"The model {model} is not a folder, and the hub shows no model of that name. If it is private, {LOG_IN}."
        ) from None
    except (OSError, httpx2.HTTPError) as error:
        raise UserError(
            f"The model {model} is not a folder, and could not be fetched from the hub{_proxy()}: {_cause(error)}"
        ) from None


def _proxy() -> str:
    """Return a clause that names the proxy for requests to the hub, if there is one. Its password is left out."""
    hub, proxies = urlsplit(constants.ENDPOINT), getproxies()
    scheme = hub.scheme if hub.scheme in proxies else "all"
    if scheme not in proxies or proxy_bypass(hub.netloc) or constants.HF_HUB_OFFLINE:
        return ""
    address = proxies[scheme].rpartition("://")[2].rpartition("@")[2].rstrip("/")
    return f" through the proxy {address}, which {scheme}_proxy names"


def _cause(error: Exception) -> str:
    """Describe the failure in one line. The hub's client wraps network errors in a general one about its cache."""
    cause = error.__cause__ if isinstance(error.__cause__, httpx2.HTTPError) else error
    if isinstance(cause, httpx2.HTTPStatusError | errors.HfHubHTTPError):
        status = f"{cause.response.status_code} {cause.response.reason_phrase}."
        return f"{status} Your token may have expired: {LOG_IN}." if cause.response.status_code == 401 else status
    return (str(cause).strip() or type(cause).__name__).splitlines()[0]
