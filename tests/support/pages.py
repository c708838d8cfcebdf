"""The Python programs and the commands in README.md and docs/."""

import ast
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
_FENCED = re.compile(r"^ *(```+|~~~+) *(.*?)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)
_NOT_PYTHON = ("sh", "toml", "ini", "json", "dockerfile")


class Block(NamedTuple):
    line: int  # of its opening fence
    code: str


def python_blocks(text):
    """Raises ValueError for a block that may be Python and does not say so, since it would never be run."""
    blocks = []
    for found in _FENCED.finditer(text):
        language, block = found[2], Block(text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[3]))
        if language == "python":
            blocks.append(block)
        elif language not in _NOT_PYTHON and (language or _parses(block.code)):
            raise ValueError(f"mark the block at line {block.line} as python, or as one of {_NOT_PYTHON}")
    return blocks


def commands(text):
    """The words of each command in the shell's blocks."""
    scripts = "".join(found[3] for found in _FENCED.finditer(text) if found[2] == "sh").replace("\\\n", " ")
    return [words for line in scripts.splitlines() if (words := shlex.split(line, comments=True))]


def _parses(code):
    try:
        return bool(ast.parse(code))
    except SyntaxError:
        return False
