"""Every Python block of README.md and docs/ runs against a real pool. See support/page_fixtures.py."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support.network import Team
from support.pages import PAGES, ROOT, python_blocks

TEAMS_POOL = "tcp://head:7600"
NEEDS_TORCH = re.compile(r'^[^#\n]*(tb\.(torch|transformers)\.|backend="tensorbroker")', re.MULTILINE)
RUN_ELSEWHERE = ("docs/ray.md", "docs/tutorial.md")  # by network/on_ray.py and test_tutorial.py


def blocks_of(page):
    return python_blocks((ROOT / page).read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page) and page not in RUN_ELSEWHERE])
def test_a_pages_programs_run_and_give_the_right_values(page, serve, folder):
    blocks = [block for block in blocks_of(page) if find_spec("torch") or not NEEDS_TORCH.search(block.code)]
    if not blocks:
        pytest.skip("PyTorch is not installed")
    environment = os.environ | {
        "TENSORBROKER_ADDRESS": serve("--no-gpu").address,
        "TENSORBROKER_BACKEND": "cpu",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
    }
    with Team(folder) as team:
        if any(TEAMS_POOL in block.code for block in blocks):
            team.serve()
            blocks = [(line, code.replace(TEAMS_POOL, team.address)) for line, code in blocks]
        command = [sys.executable, "-m", "support.page_fixtures", ROOT / page]
        subprocess.run(command, input=json.dumps(blocks), text=True, cwd=folder, env=environment, check=True)


@pytest.mark.parametrize("fence", ["```", "```py", "```pycon", "```Python", "~~~python3", "```python skip"])
def test_a_block_that_would_not_be_run_is_refused(fence):
    with pytest.raises(ValueError, match="line 2"):
        python_blocks(f"Text\n{fence}\ntb.ones(1)\n{fence[:3]}\n")


def test_a_block_in_a_list_is_found_and_a_diagram_is_not():
    assert python_blocks("```\na ──▶ b\n```\n- Item\n  ```python\n  x = 1\n  ```\n") == [(5, "x = 1\n")]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_a_pages_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([\w./-]*)(?:#([\w-]+))?\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], path
