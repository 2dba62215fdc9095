"""A function's place in its source. Unlike bytecode, that means the same to every version of Python."""

import linecache
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType

# Python 3.12 gives these no code of their own.
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
# Its name, after those of the definitions around it, its first line, and which of several such it is.
Place = tuple[str, str, int]


def place_of(code: CodeType, file: str) -> Place:
    functions = _functions_in(file)
    for name, line, candidate in functions:
        if candidate == code:
            return name, line, [it[2] for it in functions if it[:2] == (name, line)].index(code)
    raise ValueError(f"the function {code.co_name} is not in {Path(file).name}")


def code_at(place: Place, file: str) -> CodeType:
    """The file may have been edited. The line decides only among functions of one name, such as lambdas."""
    name, line, number = place
    named = [it for it in _functions_in(file) if it[0] == name]
    same = named if len(named) == 1 and not name.endswith(">") else [it for it in named if it[1] == line]
    if number >= len(same):
        raise ValueError(f"{Path(file).name} no longer has the function {name}")
    return same[number][2]


@cache
def _functions_in(file: str) -> list[tuple[str, str, CodeType]]:
    module = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    return [
        (name, linecache.getline(file, it.co_firstlineno).strip(), it) for name, it in _within(module, "")
    ]


def _within(outer: CodeType, prefix: str) -> Iterator[tuple[str, CodeType]]:
    for code in (it for it in outer.co_consts if isinstance(it, CodeType)):
        if code.co_name in _COMPREHENSIONS:
            yield from _within(code, prefix)
        else:
            yield prefix + code.co_name, code
            yield from _within(code, f"{prefix}{code.co_name}.")
