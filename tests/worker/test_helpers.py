"""The processes that plan and compute for a worker."""

import os
import pickle
import subprocess
import sys

import pytest

from tensorbroker_worker.loop import helpers

REQUEST = pickle.dumps((abs, (-1,)))


@pytest.mark.parametrize("sent", [REQUEST, REQUEST[:2], REQUEST[:-3]], ids=["whole", "begun", "cut"])
def test_a_helper_whose_worker_has_ended_adds_nothing_to_the_workers_last_words(sent):
    unread, answers = os.pipe()
    os.close(unread)
    ended = subprocess.run(
        [sys.executable, "-m", helpers.__name__], input=sent, stdout=answers, stderr=subprocess.PIPE
    )
    os.close(answers)
    assert ended.stderr == b""
