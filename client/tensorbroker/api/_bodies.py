"""From a request's bytes to a JSON object, in the encodings that people's tools send."""

import asyncio
import codecs
import json
import re
from email.message import Message
from functools import lru_cache
from typing import Any, NoReturn

from starlette.requests import Request

from tensorbroker.api._errors import Refusal
from tensorbroker_protocol.host.sizes import format_size

_BODY_SECONDS = 60
# Python also has codecs that are no charsets, and some of those take very long.
_CHARSET = re.compile(r"utf-(8|16|32).*|ascii|iso8859-\d+|cp\d+|gb\w+|big5\w*|euc_\w+|shift_jis\w*|koi8-\w")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    headers = request.headers
    charset = _charset_of(headers.get("content-type", ""))
    if (encoding := headers.get("content-encoding", "")).lower() not in ("", "identity"):
        raise Refusal(415, f"the body has the Content-Encoding {encoding:.60}. Send it uncompressed.")
    if (length := headers.get("content-length", "")).isdecimal() and float(length) > limit:
        raise _too_large(limit)
    content = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                content += piece
                if len(content) > limit:
                    raise _too_large(limit)
    except TimeoutError:
        raise Refusal(408, f"the body has not all come within {_BODY_SECONDS} s") from None
    return _parsed(content, charset)


@lru_cache(16)
def _charset_of(content_type: str) -> str:
    """A web page can send a form or plain text to any site, but JSON only with that site's leave."""
    header = Message()
    header["content-type"] = content_type
    if header.get_content_type() != "application/json":
        given = f"is {content_type:.60}" if content_type else "is missing"
        raise Refusal(415, f"the body must be JSON, and its Content-Type {given}. Send application/json.")
    name = header.get_content_charset() or "utf-8"
    try:
        if _CHARSET.fullmatch(charset := codecs.lookup(name).name):
            return charset
    except (LookupError, ValueError):
        pass
    raise Refusal(415, f"the body's charset, {name:.60}, is unknown. Send UTF-8.")


def _parsed(content: bytearray, charset: str) -> dict[str, Any]:
    # A byte order mark, or the zeros of UTF-16, say more than the header does.
    if content.startswith(_MARKS) or 0 in content[:2]:
        charset = json.detect_encoding(content)
    try:
        body = json.loads(content.decode(charset), parse_constant=_no_constant)
    except UnicodeDecodeError as error:
        raise Refusal(
            400, f"the body is not {charset.upper()}, at byte {error.start}. Name its charset in the Content-Type."
        ) from None
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    except RecursionError:
        raise Refusal(400, "the body is nested too deeply") from None
    if not isinstance(body, dict):
        raise Refusal(400, 'the body must be a JSON object, such as {"model": ...}')
    return body


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number there")


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is larger than {format_size(limit)}. Send less, or raise --api-body-limit.")
