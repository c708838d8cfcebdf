"""The routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tensorbroker.api import _encoding, _generating
from tensorbroker.api._errors import Refusal, json_response
from tensorbroker.api._exchange import Endpoint, Queue
from tensorbroker.api._guard import Guard
from tensorbroker.api._models import Models
from tensorbroker_protocol.host.api import ApiSettings

_HANDLERS = {
    "/v1/chat/completions": _generating.chat,
    "/v1/completions": _generating.complete,
    "/v1/embeddings": _encoding.embed,
    "/v1/rerank": _encoding.rerank,
    "/v2/rerank": _encoding.rerank,
    "/rerank": _encoding.rerank,
}


def create_app(settings: ApiSettings, prepared: Sequence[str] = ()) -> Starlette:
    """The `prepared` models get a small request before the first caller's."""
    models, queue = Models(), Queue(settings.queue)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        await models.prepare(prepared)
        following = asyncio.create_task(models.follow())
        yield
        following.cancel()

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": [x.description() for x in await models.all()]})

    async def describe_model(request: Request) -> Response:
        return json_response((await models.find(request.path_params["name"])).description())

    async def live(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def ready(request: Request) -> Response:
        await models.names()
        return await live(request)

    routes = [
        *[
            Route(path, Endpoint(handler, models, queue, settings.body_limit), methods=["POST"])
            for path, handler in _HANDLERS.items()
        ],
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", describe_model),
        Route("/health/live", live),
        Route("/health/ready", ready),
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(Guard, settings, open_paths=("/health/live", "/health/ready"))],
        exception_handlers={HTTPException: _no_route, Refusal: _refused},
        lifespan=lifespan,
    )
    return app


async def _refused(_: Request, error: Exception) -> Response:
    return Refusal.of(error).response()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    known = ", ".join([path for path in _HANDLERS if path.startswith("/v1/")])
    message = (
        f"there is no {request.method} {request.scope['path']:.200}. There are GET /v1/models, and POST {known}."
    )
    return Refusal(error.status_code, message, code="unknown_url", headers=error.headers).response()
