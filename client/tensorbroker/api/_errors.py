"""Errors in OpenAI's form, and the status that each of the client's errors takes."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from tensorbroker_protocol.errors import BackendUnavailable, OutOfMemory, Timeout, Unsupported, WorkerLost

log = logging.getLogger("tensorbroker.api")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_PASSING = (BackendUnavailable, OutOfMemory, Timeout, WorkerLost)


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code, self.headers = status, message, param, code, headers

    @staticmethod
    def of(error: Exception) -> "Refusal":
        """`tb.text` raises Python's own errors for bad input."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Refusal):
            return error
        if isinstance(error, _PASSING):
            return Refusal(503, str(error))
        if isinstance(error, ValueError | TypeError | IndexError | Unsupported):
            # Libraries look for this code, and then shorten the conversation.
            is_too_long = "the model's context" in str(error)
            return Refusal(400, str(error), code="context_length_exceeded" if is_too_long else None)
        log.error("a request failed", exc_info=error)
        return Refusal(500, f"the server failed with {type(error).__name__}. Its log has more.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message, param = _encodable(self.message), self.param and _encodable(self.param)
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _encodable(text: str) -> str:
    """It may quote a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()
