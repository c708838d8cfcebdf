"""One request for work, from its place in the queue to its answer or its caller's hang-up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tensorbroker.api._bodies import read_json
from tensorbroker.api._errors import Refusal, json_response
from tensorbroker.api._forms import event
from tensorbroker.api._models import Models

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Queue:
    """Counts the requests that are open. They wait in the workers' queues, and never here."""

    def __init__(self, limit: int) -> None:
        self.limit, self.taken = limit, 0


class Exchange:
    def __init__(self, models: Models, queue: Queue, scope: Scope, receive: Receive, send: Send) -> None:
        self.models, self.queue = models, queue
        self.is_streaming = False
        self._scope, self._receive, self._send = scope, receive, send
        self._places = 0

    def take_places(self, count: int) -> None:
        """In all. A request that asks for several texts takes one for each."""
        queue = self.queue
        if count > queue.limit:
            raise Refusal(400, f"this request asks for {count} texts, and the server's queue holds {queue.limit}")
        if queue.taken - self._places + count > queue.limit:
            message = f"the server's queue of {queue.limit} requests is full. Try again in a moment."
            raise Refusal(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        queue.taken += count - self._places
        self._places = count

    async def answer(self, content: Any) -> None:
        await json_response(content)(self._scope, self._receive, self._send)

    async def write(self, events: bytes, is_last: bool = False) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})

    async def refuse(self, refusal: Refusal) -> None:
        """Once a stream has begun, its status has been sent. OpenAI's clients raise for such an event."""
        if self.is_streaming:
            await self.write(event(refusal.body()), is_last=True)
        else:
            await refusal.response()(self._scope, self._receive, self._send)


class Endpoint:
    """An ASGI application, since Starlette's own endpoints go on working for a caller who has hung up."""

    def __init__(
        self,
        handler: Callable[[Exchange, dict[str, Any]], Awaitable[None]],
        models: Models,
        queue: Queue,
        body_limit: int,
    ) -> None:
        self._handler, self._models, self._queue, self._body_limit = handler, models, queue, body_limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._models, self._queue, scope, receive, send)
        try:
            exchange.take_places(1)
            body = await read_json(Request(scope, receive), self._body_limit)
            async with asyncio.TaskGroup() as group:
                hang_up = group.create_task(_raise_at_hang_up(receive))
                await self._handler(exchange, body)
                hang_up.cancel()
        except* ClientDisconnect:
            pass
        except* Exception as error:
            with contextlib.suppress(OSError):  # which some servers raise once the caller has gone
                await exchange.refuse(Refusal.of(error))
        finally:
            exchange.take_places(0)


async def _raise_at_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect
