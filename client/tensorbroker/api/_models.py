"""The pool's models of text, by name. Each request sees what was published when it came."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorbroker import text
from tensorbroker._models.model import Model
from tensorbroker._models.publishing import lookup_async, published
from tensorbroker._models.text import TextSettings
from tensorbroker.api._errors import Refusal, log
from tensorbroker_protocol.messages.objects import Listed

T = TypeVar("T")
_ROUTES = {"generate": "/v1/chat/completions or /v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}
_FOLLOW_SECONDS = 10
_NAMES_IN_ERRORS = 20


class Served(NamedTuple):
    name: str
    model: Model
    settings: TextSettings
    created: int

    def description(self) -> dict[str, Any]:
        standard = {"id": self.name, "object": "model", "created": self.created, "owned_by": "tensorbroker"}
        return standard | {"task": self.settings.task, "max_model_len": self.settings.max_length}


class Models:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], asyncio.Task[Served | None]] = {}  # by name and version
        self._last: dict[str, Served] = {}
        self._asking: asyncio.Task[dict[str, Listed]] | None = None
        self._next: asyncio.Task[dict[str, Listed]] | None = None

    async def find(self, name: str, task: str | None = None) -> Served:
        names = await self.names()
        if (served := await self._served(names[name]) if name in names else None) is None:
            raise await self._absent(name, task, names)
        if task not in (None, served.settings.task):
            raise Refusal(400, f"the model {name} is for {_ROUTES[served.settings.task]}", "model")
        return served

    async def run(self, name: str, task: str, work: Callable[[Served], Coroutine[Any, Any, T]]) -> T:
        """Asking the pool takes as long as a short request's work. So the work starts on the version that was
        published last time, and is done again if that has changed.
        """
        last = self._last.get(name)
        early = asyncio.create_task(work(last)) if last and last.settings.task == task else None
        try:
            served = self._last[name] = await self.find(name, task)
            if early and served is last:
                return await early
        finally:
            if early and not early.cancel() and not early.cancelled():
                early.exception()  # or asyncio would log one that no one has asked for
        return await work(served)

    async def all(self) -> list[Served]:
        """One that cannot be looked up does not hide the others."""
        rows = (await self.names()).values()
        found = await asyncio.gather(*map(self._served, rows), return_exceptions=True)
        return [served for served in found if isinstance(served, Served)]

    async def names(self) -> dict[str, Listed]:
        """The requests that come while the pool is being asked share the next question."""
        self._next = self._next or asyncio.create_task(self._ask())
        return await asyncio.shield(self._next)

    async def follow(self) -> None:
        """An idle server must let go of what is unpublished too, or the pool could never delete it."""
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if self._found:
                with contextlib.suppress(Refusal):
                    await self.names()

    async def prepare(self, names: Sequence[str]) -> None:
        """Connect, and spare each model's first caller the time for its tokenizer, its trace and its template."""
        try:
            await self.names()
        except Refusal as refusal:  # the pool, or its first worker, may yet come
            log.warning("%s", refusal.message)
            return
        for name in names:
            # Whatever is wrong with a model is for its callers to be told.
            with contextlib.suppress(Exception):
                _, model, settings, _ = await self.find(name)
                if settings.task == "embed":
                    await text.embed_async(model, "a")
                elif settings.task == "rerank":
                    await text.rerank_async(model, "a", "a")
                elif settings.chat_template:
                    await anext(text.chat_async(model, [{"role": "user", "content": "a"}], 1), None)
                else:
                    await anext(text.complete_async(model, "a", 1), None)

    async def _ask(self) -> dict[str, Listed]:
        if self._asking is not None:
            await asyncio.wait([self._asking])
        self._asking, self._next = self._next, None
        try:
            rows = await asyncio.to_thread(published, details=True)
        except Exception as error:
            raise Refusal(503, f"the pool cannot be asked for its models: {error}") from None
        finally:
            self._asking = None
        # An operator's key sees other keys' private names, which are not this server's to offer.
        names = {row.name: row for row in rows if row.kind == "model" and row.access != "foreign"}
        versions = {(name, row.version) for name, row in names.items()}
        self._found = {key: found for key, found in self._found.items() if key in versions}
        self._last = {name: x for name, x in self._last.items() if (name, x.model.version) in versions}
        return names

    async def _served(self, row: Listed) -> Served | None:
        if (found := self._found.get(key := (row.name, row.version))) is None:
            found = self._found[key] = asyncio.create_task(self._look_up(row))
        return found.result() if found.done() else await asyncio.shield(found)

    async def _look_up(self, row: Listed) -> Served | None:
        """None if it is not for text. If the name has changed since it was listed, it is listed again."""
        try:
            model = await lookup_async(row.name)
        except KeyError:
            model = None
        except Exception as error:
            self._found.pop((row.name, row.version), None)
            log.error("the model %s cannot be looked up: %s", row.name, error)
            raise Refusal(503, f"the model {row.name} cannot be looked up: {error}") from None
        if not isinstance(model, Model) or model.version != row.version:
            self._found.pop((row.name, row.version), None)
            present = (await self.names()).get(row.name)
            return None if present is None else await self._served(present)
        if (settings := model.text) is None or settings.task not in _ROUTES:
            return None
        return Served(row.name, model, settings, int(row.published))

    async def _absent(self, name: str, task: str | None, names: dict[str, Listed]) -> Refusal:
        fitting = [x.name for x in await self.all() if task in (None, x.settings.task)][:_NAMES_IN_ERRORS]
        problem = "is not one that generates, embeds or reranks texts" if name in names else "does not exist"
        others = f"There are {', '.join(fitting)}." if fitting else "Publish one with `tensorbroker publish`."
        return Refusal(404, f"the model {name!r:.300} {problem}. {others}", "model", "model_not_found")
