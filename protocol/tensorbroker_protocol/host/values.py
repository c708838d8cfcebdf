"""Switches and numbers, from an argument or as people type them. Each raises a ValueError that quotes the value."""

import os
from collections.abc import Callable, Sequence
from math import isfinite
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")

TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def parse_truth(value: Any) -> bool:
    if str(value).strip().lower() not in TRUTH:
        raise ValueError(f"{value!r} is neither true nor false")
    return TRUTH[str(value).strip().lower()]


def parse_choice(choices: Sequence[str], value: object) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise ValueError(f"{value!r:.60} is not one of {', '.join(choices)}")
    return word


def parse_count(value: Any) -> int:
    if not (isinstance(value, Integral | str) and str(value).strip().isdecimal()):
        raise ValueError(f"{value!r} is not a whole number from 0 up")
    return min(int(value), 2**62)


def parse_positive(value: Any) -> float:
    try:
        number = float(value) if isinstance(value, Real | str) else 0.0
    except ValueError:
        number = 0.0
    if not (isfinite(number) and number > 0):
        raise ValueError(f"{value!r} is not a positive number")
    return number


def named(name: str, parse: Callable[[Any], T], value: Any) -> T:
    """`parse(value)`, with `name` at the head of its error."""
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def may_spin() -> bool:
    """May this process use a core to wait, where waking from sleep would be slower?"""
    return named("TENSORBROKER_SPIN", parse_truth, os.environ.get("TENSORBROKER_SPIN", "").strip() or True)
