"""A function's source, in a form that every version of Python gives alike."""

import ast
import functools
import linecache
import types
import warnings
from typing import Any

from stoker._datasets.fingerprint.definitions import describe_bytecode
from stoker._inspect.objects import nested_code

_Place = tuple[str, int]  # a function's name and first line


def describe_source(code: types.CodeType) -> str:
    """Empty if there is no source, or if the file was edited after this code was loaded."""
    if code.co_name == "__init__" and code.co_filename == "<string>":  # A dataclass wrote it.
        return repr(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
    linecache.checkcache(code.co_filename)
    trees, compiled = _functions("".join(linecache.getlines(code.co_filename)))
    place = code.co_name, code.co_firstlineno
    if place not in trees or describe_bytecode(code) not in map(describe_bytecode, compiled[place]):
        return ""
    return ascii(_plain(trees[place]))


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> tuple[dict[_Place, list[Any]], dict[_Place, list[Any]]]:
    """A file's functions, as syntax trees and as code. Lambdas may share a place."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were shown when it was imported.
            tree = ast.parse(text)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}, {}
    compiled: dict[_Place, list[Any]] = {}
    for code in nested_code(module):
        compiled.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    trees: dict[_Place, list[Any]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if (place := (getattr(node, "name", "<lambda>"), line)) in compiled:
                trees.setdefault(place, []).append([node.args, node.body])
    return trees, compiled


def _plain(node: Any) -> Any:
    """Later versions of Python add fields that are empty, and empty pieces to f-strings."""
    if isinstance(node, list):
        return list(map(_plain, node))
    if isinstance(node, ast.Constant):
        return [node.value]
    if isinstance(node, ast.JoinedStr):
        return "f", [piece for piece in _plain(node.values) if piece != [""]]
    if isinstance(node, ast.AST):
        fields = sorted(ast.iter_fields(node))
        return type(node).__name__, [(n, _plain(v)) for n, v in fields if v not in (None, [])]
    return node
