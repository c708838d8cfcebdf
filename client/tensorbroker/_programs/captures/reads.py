"""What a function may have read while it was traced, from the bytecode of all that ran.

A profile hook says which code ran. Debuggers and coverage use other hooks. The bytecode gives the names that the
code loads, and what it does with each next. Where that is not plain, all of the value counts as read.
"""

import dis
import gc
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Name = str | int  # of a variable or an attribute, or a constant key
Use = tuple[str, Name]  # "." and an attribute, or "[" and a key
ANY: Use = ("*", "")
WRITE: Use = (".", "__setitem__")
ADDERS = frozenset({"__setitem__", "add", "append", "appendleft", "clear", "extend", "insert", "update"})
ITEMS = "[]"  # among the names that are stored, it stands for any item of any container

_WRITERS = ADDERS | {"discard", "fill", "pop", "popitem", "popleft", "remove", "reverse", "setdefault", "sort"}
_BY_NAME = frozenset({"getattr", "hasattr"})
_OPENERS = _BY_NAME | {"__dict__", "__getattribute__", "attrgetter", "methodcaller", "vars"}

# The arrays of these libraries are compared whole, and the state of the others only goes into what they print.
_ARRAYS = frozenset({"numpy", "pandas", "tensorbroker", "tensorbroker_protocol"})
_PRINTERS = frozenset({"ipykernel", "loguru", "rich", "structlog", "tqdm"})
# These hand on their caller's values. The state of the other standard modules, such as logging, is their own.
_CARRIERS = frozenset({"argparse", "collections", "configparser", "copy", "dataclasses", "os", "types", "weakref"})
_SHARED_MEMORY = frozenset({"multiprocessing.sharedctypes", "multiprocessing.shared_memory"})
_MANY_FUNCTIONS = 64  # past these, a library's code is only noted, or the looks would take quadratic time
_STANDARD = os.path.dirname(dis.__file__)

# A letter for each instruction that matters, in any version of Python, so that a pattern is a regular expression.
_LETTERS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "G"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "F"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"), "L"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "A"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "K"),
    **dict.fromkeys(("BINARY_SUBSCR", "BINARY_OP []"), "S"),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), "W"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR"), "="),
    "BINARY_OP +=": "i",
    "CALL": "C",
    "COPY": "D",
    "IMPORT_NAME": "I",
    "MATCH_CLASS": "M",
    "STORE_SLICE": "w",
}
_SKIPPED = frozenset({"EXTENDED_ARG", "NOP", "PRECALL", "SWAP"})
_COUNTS = re.compile("Ki=").match  # n += 1
_WRITES_ITEM = re.compile("[KL](W|DDSKiW)").match  # d[key] = value, or d[key] += 1
_CONSTANT_ARGUMENT = re.compile("K[KL]?C").match  # ("key") or ("key", default)
_CONSTANT_ATTRIBUTE = re.compile("[GFL]A*(K)[KL]?C").match  # (x.y, "name") or (x.y, "name", default)
_ONE_ARGUMENT = re.compile("[GFL]A*C").match


class _Code(NamedTuple):
    uses: list[tuple[Name, Use]]
    variables: set[str]  # the global ones
    attributes: set[str]
    stored: set[str]
    imports: list[str]
    opens: bool  # may it read attributes that it does not name?


class Reads:
    def __init__(self) -> None:
        self.uses: dict[Name, frozenset[Use]] = {}
        self.variables: dict[int, tuple[dict[str, Any], set[Name]]] = {}  # each module's globals, and those read
        self.attributes: set[Name] = {"__call__", "__wrapped__"}
        self.stored: set[str] = set()
        self.imports: set[str] = set()
        self.program_modules: set[Name] = set()  # whose code ran
        self.codes: dict[int, CodeType] = {}
        self.is_whole = True  # did the hook see all that ran?
        self._openers: set[str | None] = set()  # the libraries whose code opens objects. None is the program
        self._program: str | None = None  # the package of the first code to run
        self._ran: set[tuple[int, int]] = set()

    def opens(self, module: str) -> bool:
        """May any attribute of this module's objects have been read? A library is taken to open only its own."""
        return None in self._openers or module.partition(".")[0] in self._openers

    def opens_module(self, namespace: Mapping[str, Any]) -> bool:
        """A library's modules are never opened, since they lead to all of its state."""
        return None in self._openers and self._is_program(namespace)

    def note(self, work: Callable[[], T], before_new_code: Callable[[], object]) -> T:
        passed: set[int] = set()
        previous = sys.getprofile()

        def hook(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and id(frame.f_globals) not in passed and _place(frame) not in self._ran:
                if not is_followed(frame.f_globals):
                    passed.add(id(frame.f_globals))
                elif self._matters(frame):
                    self._add(frame)
                    if len(self.codes) <= _MANY_FUNCTIONS or self._is_program(frame.f_globals):
                        before_new_code()

        sys.setprofile(hook)
        try:
            return work()
        finally:
            # At a debugger's prompt, no hook is called.
            self.is_whole &= bool(passed) and sys.getprofile() is hook
            if previous is None or callable(previous):
                sys.setprofile(previous)
            else:
                previous.enable()  # cProfile, before Python 3.12

    def _matters(self, frame: FrameType) -> bool:
        caller: FrameType | None = frame
        if _is_standard(frame.f_globals):
            return frame.f_back is not None and _place(frame.f_back) in self._ran
        collectors = [getattr(callback, "__code__", None) for callback in gc.callbacks]
        while caller is not None and caller.f_code is not Reads.note.__code__:
            # A module is imported only once, and the garbage collector's callbacks are no part of the function.
            if caller.f_code.co_name == "_find_and_load" or caller.f_code in collectors:
                return False
            caller = caller.f_back
        return True

    def _add(self, frame: FrameType) -> None:
        code, namespace = _scanned(frame.f_code), frame.f_globals
        self._ran.add(_place(frame))
        self.codes[id(frame.f_code)] = frame.f_code
        for name, use in code.uses:
            self.uses[name] = self.uses.get(name, frozenset()) | {use}
        self.variables.setdefault(id(namespace), (namespace, set()))[1].update(code.variables)
        self.attributes |= code.attributes
        self.stored |= code.stored
        for name in code.imports:
            if namespace.get("__package__") or not name.startswith("."):
                name = resolve_name(name, namespace.get("__package__"))
                self.imports |= {name, name.partition(".")[0]}
        self._program = self._program or _package(namespace)
        if is_program := self._is_program(namespace):
            self.program_modules.add(str(namespace.get("__name__")))
        if code.opens:
            self._openers.add(None if is_program or _is_standard(namespace) else _package(namespace))

    def _is_program(self, namespace: Mapping[str, Any]) -> bool:
        """Is it the function's own package, or a module that is not installed?"""
        is_installed = "-packages" in str(namespace.get("__file__")) or _is_standard(namespace)
        return is_followed(namespace) and (not is_installed or _package(namespace) == self._program)


def is_followed(namespace: Mapping[str, Any]) -> bool:
    """May the code of the module with these globals read the program's state?"""
    name, package = namespace.get("__name__"), _package(namespace)
    if _is_standard(namespace):
        return package in _CARRIERS or name in _SHARED_MEMORY
    return (package not in _ARRAYS and package not in _PRINTERS) or name == "tensorbroker.optim"


def _is_standard(namespace: Mapping[str, Any]) -> bool:
    file = str(namespace.get("__file__", _STANDARD))
    return _package(namespace) in sys.stdlib_module_names and file.startswith(_STANDARD)


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _place(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), id(frame.f_globals)


@lru_cache(4096)
def _scanned(code: CodeType) -> _Code:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _SKIPPED]
    text = "".join(_LETTERS.get(x.opname) or _LETTERS.get(f"{x.opname} {x.argrepr}", "-") for x in steps)
    values = [step.argval for step in steps]
    # The interpreter calls a special method without naming it.
    found, opens = _Code([], set(), {code.co_name}, set(), [], False), "M" in text
    measured = set()  # where the arguments of len end

    def is_key(at: int) -> bool:
        return text[at] == "K" and type(values[at]) in (str, int)

    def use_at(at: int) -> Use:
        """What the instructions from here do with the value that has just been loaded."""
        if at in measured:
            return ".", "__len__"
        if _WRITES_ITEM(text, at):
            return WRITE
        if text.startswith("KS", at) and is_key(at):
            return "[", values[at]
        if text[at] == "A" and values[at] == "get" and _CONSTANT_ARGUMENT(text, at + 1) and is_key(at + 1):
            found.uses.append((values[at + 1], ANY))
            return "[", values[at + 1]
        return (".", values[at]) if text[at] == "A" else ANY

    for at, (letter, value) in enumerate(zip(text, values)):
        if letter in "GFA" and not _COUNTS(text, at + 1):
            if letter != "F":
                (found.variables if letter == "G" else found.attributes).add(value)
            found.uses.append((value, ANY if steps[at].opname == "IMPORT_FROM" else use_at(at + 1)))
            if (letter, value) == ("G", "len") and (call := _ONE_ARGUMENT(text, at + 1)):
                measured.add(call.end() - 1)
            elif value in _BY_NAME and (call := _CONSTANT_ATTRIBUTE(text, at + 1)):
                found.attributes.add(name := str(values[call.start(1)]))
                found.uses.append((name, ANY))
            elif value in _OPENERS:
                opens = True
            elif value in _WRITERS or value in ("setattr", "__setattr__"):
                found.stored.add(ITEMS if value in _WRITERS else "setattr")
        elif text.startswith("KS", at) and is_key(at):
            found.uses.append((value, use_at(at + 2)))
        elif letter in "=Ww":
            found.stored.add(value if letter == "=" else ITEMS)
        elif letter == "I":
            found.imports.append("." * values[at - 2] + value)
    return found._replace(opens=opens)
