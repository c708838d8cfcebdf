"""The WGSL functions in shaders/. A kernel gets only those that it calls, which keeps compiling short."""

import re
from functools import cache, lru_cache
from importlib.resources import files
from string import Template

_FUNCTION = re.compile(r"^fn (\w+)\(.*?^}", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"(\w+)\(")


@cache
def _functions() -> dict[str, str]:
    text = ""
    for path in (files("tensorbroker_worker.backends.wgpu") / "shaders").iterdir():
        template = Template(path.read_text())
        types = ("i32", "u32", "i64", "u64") if template.get_identifiers() else ("",)
        text += "".join(template.substitute(T=name, U=f"u{name[1:]}", BITS=name[1:]) for name in types)
    return {match[1]: match[0] for match in _FUNCTION.finditer(text)}


@lru_cache(256)  # a model's layers, and its plans of other sizes, repeat a few texts
def needed_by(code: str) -> str:
    functions = _functions()
    found: set[str] = set()
    unread = [code]
    while unread:
        for name in functions.keys() & set(_CALL.findall(unread.pop())) - found:
            found.add(name)
            unread.append(functions[name])
    return "\n".join(functions[name] for name in sorted(found))
