"""The page's routes, and who may use them."""

import asyncio
import base64
import hmac
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from bridge import security
from bridge.network import ADDRESS, dialable, is_loopback
from rollout import web
from tandem.ui.run import Run

log = logging.getLogger(__name__)

HEADERS = {
    # Trusted Types make the browser refuse any string that a script would have it parse as HTML.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class Query(BaseModel, allow_inf_nan=False):
    edition: str = ""
    have: int = 0
    last: int | None = None
    count: int = 20
    kind: Literal["rollouts", "evals"] = "rollouts"
    step: int = 0
    low: float | None = None
    high: float | None = None
    status: str = ""
    page: int | None = None
    line: int = 0


ANSWERS: dict[str, Callable[[Run, Query], Any]] = {
    "news": lambda run, q: run.news(q.edition, q.have),
    "timeline": lambda run, q: run.timeline(q.last, q.count),
    "samples": lambda run, q: run.step(q.kind, q.step).listed(q.low, q.high, q.status, q.page or 0),
    "group": lambda run, q: run.step(q.kind, q.step).group(q.line, q.page, run.tokenizer()),
    "whole": lambda run, q: run.step(q.kind, q.step).whole(q.line, run.tokenizer()),
}


def _has_token(headers: Mapping[str, str], token: str) -> bool:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return web.presents(headers, token)
    try:
        return hmac.compare_digest(base64.b64decode(credentials).partition(b":")[2], token.encode())
    except ValueError:
        return False


def _names_loopback(host: str) -> bool:
    """On any port, since a tunnel may change it."""
    name = host.lower() if host.endswith("]") else host.lower().rsplit(":", 1)[0]
    return bool(ADDRESS.fullmatch(f"{name}:0")) and is_loopback(f"{name}:0")


def application(run: Run, address: str) -> Starlette:
    token = security.token()

    def refusal(request: Request) -> Response | None:
        if token and not _has_token(request.headers, token):
            challenge = {"www-authenticate": 'Basic realm="Tandem"'}
            return PlainTextResponse(f"Give {security.TOKEN} as the password, with any user name.", 401, challenge)
        # A web site can point a name of its own at 127.0.0.1, and would then read the run through the user's browser.
        if not token and is_loopback(address) and not _names_loopback(request.headers.get("host", "")):
            return PlainTextResponse(f"Open this page at localhost, or set {security.TOKEN}.", 403)
        return None

    async def guard(request: Request, proceed: RequestResponseEndpoint) -> Response:
        response = refusal(request) or await proceed(request)
        response.headers.update(HEADERS)
        return response

    def route(name: str) -> Route:
        def answer(request: Request) -> Response:
            try:
                query = Query.model_validate(dict(request.query_params))
            except ValidationError as error:
                problem = error.errors()[0]
                return PlainTextResponse(f"{problem['loc'][0]}: {problem['msg']}", 400)
            # In ASCII, because a sample's text may hold a lone surrogate, which UTF-8 cannot carry.
            return Response(json.dumps(ANSWERS[name](run, query)), media_type="application/json")

        return Route(f"/api/{name}", answer)

    static = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return Starlette(routes=[*map(route, ANSWERS), static], middleware=[Middleware(BaseHTTPMiddleware, guard)])


def serve(run: Path, listen: str = "127.0.0.1:7780", insecure: bool = False) -> None:
    """Until it is interrupted."""
    folder, secure = Run(run), security.uses_tls()
    listener, address = web.listen(listen, insecure)

    async def serving() -> None:
        task = web.serve(application(folder, address), listener, secure)
        password = f" The password is {security.TOKEN}, with any user name." if security.token() else ""
        log.info("Showing %s at %s://%s/%s", run, "https" if secure else "http", dialable(address), password)
        await task

    with listener:
        asyncio.run(serving())
