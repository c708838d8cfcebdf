"""Makes `isinstance` take our arrays for NumPy's, and NumPy's for ours.

Libraries use that test to tell an array from a list or a key, as h5py does for a mask and pandas for a grouping.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np


class AnyArray(type):
    """A ported program also tests the arrays that other libraries give it."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, np.ndarray)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, np.ndarray)


def apparent_class(array: Any) -> type:
    """For `__class__`, which `isinstance` asks once the true class has failed its test.

    Only a test that is written in Python is told that this is NumPy's class. Compiled code would go on to read
    NumPy's C structure, so it gets the true answer, and converts the array.
    """
    caller = sys._getframe(1)
    return np.ndarray if _is_type_test(caller.f_code, caller.f_lasti) else type(array)


@lru_cache(4096)
def _is_type_test(code: CodeType, offset: int) -> bool:
    """Does the expression that is running start with the name `isinstance`?"""
    instructions = list(dis.get_instructions(code))
    running = [step for step in instructions if step.offset <= offset][-1]
    return any(step.argval == "isinstance" and _start(step) == _start(running) for step in instructions)


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
