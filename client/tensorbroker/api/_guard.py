"""Who may ask at all: by the host's name in the request, the address that it came to, and its key."""

import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorbroker.api._errors import Refusal
from tensorbroker_protocol.host.api import ApiSettings
from tensorbroker_protocol.host.http import HostNames, is_loopback


class Guard:
    def __init__(self, app: ASGIApp, settings: ApiSettings, open_paths: Collection[str]) -> None:
        """The `open_paths` take no key."""
        self._app, self._open_paths, self._insecure = app, open_paths, settings.insecure
        self._names, self._keys = HostNames(settings.host_names), [key.encode() for key in settings.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        if not self._names.admit(headers.get("host")):
            return Refusal(403, "unknown host name: allow it with --http-name, or in TENSORBROKER_HTTP_NAME")
        if scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths:
            return None
        if self._keys:
            return self._check_key(headers.get("authorization", ""))
        if self._insecure or not _is_public(scope):
            return None
        return Refusal(
            403,
            "without keys, this API answers only on loopback. "
            "Start it with TENSORBROKER_API_KEY, or with TENSORBROKER_API_INSECURE=1.",
        )

    def _check_key(self, authorization: str) -> Refusal | None:
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            problem = "this API needs a key, in the header Authorization: Bearer KEY"
        elif any([hmac.compare_digest(key.strip().encode(), known) for known in self._keys]):  # noqa: C419
            return None
        else:
            problem = "this is not one of the API's keys"
        return Refusal(401, problem, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _is_public(scope: Scope) -> bool:
    """Did it come to an address that other hosts can reach? Someone else's server may listen anywhere."""
    try:
        return not is_loopback((scope.get("server") or [""])[0])
    except ValueError:
        return False  # a Unix socket
