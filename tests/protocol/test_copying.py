import os
import threading

import numpy as np
import pytest

from support.pools import until
from tensorbroker_protocol.host.copying import copy_all, copy_of


@pytest.mark.parametrize("size", [0, 1, 2**18 - 1, 2**18, 3_000_001])
def test_a_copy_is_whole_and_the_callers_own(size):
    source = np.arange(size, dtype="float32")
    for array in (source, source[::-1]):
        copied = copy_of(array)
        np.testing.assert_array_equal(copied, array)
        assert not np.shares_memory(copied, array)


def test_rows_are_gathered_and_converted():
    rows = [np.arange(700_001, dtype="int16") + number for number in range(3)]
    whole = np.zeros((3, 700_001), "int32")
    copy_all(zip(whole, rows))
    np.testing.assert_array_equal(whole, rows)


def test_an_error_on_any_thread_reaches_the_caller():
    target = np.zeros(2**22, "float32")
    target.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        copy_all([(target, np.ones(2**22, "float32"))])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_helpers_leave_when_idle_and_a_forked_child_needs_none_of_them():
    source = np.arange(2**22)
    copy_of(source)
    if (child := os.fork()) == 0:
        os._exit(int(not np.array_equal(copy_of(source), source)))
    assert os.waitpid(child, 0)[1] == 0
    until(lambda: not any(thread.name == "tensorbroker copying" for thread in threading.enumerate()))
