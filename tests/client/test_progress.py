"""Long work shows a bar on a terminal, and nothing anywhere else."""

import io
import sys
import time

import numpy as np
import pytest

import tensorbroker as tb
from support.pools import until
from tensorbroker._programs import progress
from tensorbroker_protocol.messages.objects import StoreLink


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")


def test_publishing_shows_its_name_as_text_and_its_bytes(cpu, monkeypatch):
    awaited = iter(["publishing [red]w", "1.0/2.0 MiB"])

    def put(link, contents, advance, usual=StoreLink.put):
        for content in contents:
            until(lambda text=next(awaited): text in screen.getvalue())  # noqa: B008
            usual(link, [content], advance)

    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(StoreLink, "put", put)
    tb.publish("[red]w", {name: np.random.default_rng().random(2**17) for name in "ab"})
    tb.unpublish("[red]w")
    assert next(awaited, None) is None
    assert "\x1b[?25h" in screen.getvalue()  # the cursor is back


def test_a_log_gets_nothing(capsys):
    with progress.progress("loading", 10) as advance:
        advance(5)
        time.sleep(0.1)
    assert capsys.readouterr() == ("", "")
