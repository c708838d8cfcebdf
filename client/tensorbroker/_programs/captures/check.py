"""A test that is written as lines of Python, since those run several times faster than a loop over records."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import count
from types import CodeType, FunctionType
from typing import Any

_SOURCE = """
def holds(roots):
    try:
        {lines}
        return True
    except Exception:
        return False
"""


class Check:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._numbers = count()

    def constant(self, value: Any) -> str:
        """A name for a value, which the test keeps alive."""
        self._constants[name := f"c{next(self._numbers)}"] = value
        return name

    def assign(self, expression: str) -> str:
        self._lines.append(f"{(variable := f'v{next(self._numbers)}')} = {expression}")
        return variable

    def unpack(self, expression: str, length: int) -> list[str]:
        variables = [f"v{next(self._numbers)}" for _ in range(length)]
        self._lines.append(f"[{', '.join(variables)}] = {expression}")
        return variables

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return False")

    @cached_property
    def holds(self) -> Callable[[Sequence[Any]], bool]:
        """A function of what the lines call `roots`. A line that raises fails the test."""
        return FunctionType(_compiled(_SOURCE.format(lines="\n        ".join(self._lines))), self._constants)


@lru_cache(64)
def _compiled(source: str) -> CodeType:
    exec(compile(source, "<what a compiled function read>", "exec"), namespace := dict[str, Any]())
    code: CodeType = namespace["holds"].__code__
    return code
