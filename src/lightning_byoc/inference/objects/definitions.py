"""The statement of a source file that defines a name, and the global names that its code reads."""

import __future__

import ast
import dis
import inspect
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType

_SCOPES = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@cache
def parsed(file: str) -> ast.Module:
    return ast.parse(Path(file).read_bytes(), file)


def statements_defining(file: str, name: str) -> list[ast.stmt]:
    """At the top level, which includes the body of an `if`, a `try` or a `with` there."""
    return [it for it in _top_level(parsed(file)) if name in _names_defined(it)]


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*_SCOPES, ast.expr)):
            yield from _top_level(child)


def _names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Assign):
        return [it.id for it in statement.targets if isinstance(it, ast.Name)]
    return [statement.name] if isinstance(statement, _SCOPES) else []


def compiled(statement: ast.stmt, file: str) -> CodeType:
    imports = [it for it in parsed(file).body if isinstance(it, ast.ImportFrom) and it.module == "__future__"]
    flags = sum(getattr(__future__, alias.name).compiler_flag for it in imports for alias in it.names)
    return compile(ast.Module([statement], []), file, "exec", flags, dont_inherit=True)


def code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from code_within(inner)


@cache
def globals_read(code: CodeType) -> set[str]:
    """By this code alone, without the functions and classes within it."""
    return {it.argval for it in dis.get_instructions(code) if it.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def split_by_time(code: CodeType) -> tuple[list[CodeType], list[CodeType]]:
    """The code that runs as a statement does, and the functions that it defines."""
    at_once, functions = [code], []
    for inner in (it for it in code.co_consts if isinstance(it, CodeType)):
        is_comprehension = inner.co_name.startswith("<") and inner.co_name != "<lambda>"
        if inner.co_flags & inspect.CO_OPTIMIZED and not is_comprehension:
            functions.append(inner)
        else:
            inner_at_once, inner_functions = split_by_time(inner)
            at_once += inner_at_once
            functions += inner_functions
    return at_once, functions


@cache
def modules_imported(node: ast.AST, package: str) -> set[str]:
    """Every module that an import within `node` may mean, with the packages around it."""
    names: list[str] = []
    for it in ast.walk(node):
        if isinstance(it, ast.Import):
            names += [alias.name for alias in it.names]
        elif isinstance(it, ast.ImportFrom):
            above = package.rsplit(".", it.level - 1)[0] if it.level else ""
            names += [".".join(filter(None, [above, it.module, alias.name])) for alias in it.names]
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
