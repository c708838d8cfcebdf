"""A plugin that keeps the run with PyTorch from repeating tests of the run without it that have no use for it."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest


def pytest_addoption(parser):
    summary = "without PyTorch, list in it the tests that pass and do not mention PyTorch; with it, leave those out"
    parser.addoption("--passed-without-torch", type=Path, metavar="FILE", help=summary)


def pytest_collection_modifyitems(config, items):
    if (file := config.getoption("--passed-without-torch")) and find_spec("torch"):
        passed = set(file.read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield  # which raises for a test that fails or is skipped
    file = item.config.getoption("--passed-without-torch")
    if file and not find_spec("torch") and not mentions_torch(item):
        with file.open("a") as passed:
            passed.write(f"{item.nodeid}\n")
    return result


def mentions_torch(item):
    """In its name, its own code, or the code that its file's tests share."""
    return "torch" in item.nodeid or not {None, item.originalname}.isdisjoint(_mentions(item.path))


@cache
def _mentions(path):
    """The names of the tests that have one, and None for any other statement."""
    found = [node for node in ast.parse(path.read_text()).body if re.search("torch", ast.unparse(node), re.I)]
    return {name if (name := getattr(node, "name", "")).startswith("test_") else None for node in found}
