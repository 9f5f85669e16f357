"""Whether another process may import the running script, and which of its names it would get."""

import ast
import functools
import importlib.util
import multiprocessing
import os
import sys
import tokenize
import types
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from stoker._transport.classes import MAIN_MODULES, has_name
from stoker._util.patching import attribute_set


class MainScript(NamedTuple):
    """A script that can be imported without running its work."""

    path: str
    module: str | None  # Its name, if it was run with -m.
    guarded_lines: tuple[range, ...]
    importable_names: frozenset[str]

    def defines(self, definition: Any) -> bool:
        """Whether importing the script defines this very class or function again."""
        top_name = definition.__qualname__.partition(".")[0]
        return top_name in self.importable_names and has_name(definition)


def importable_main() -> MainScript | None:
    """The running script, if its work is under a `__main__` guard."""
    main = sys.modules.get("__main__")
    path = getattr(main, "__file__", None)
    if not isinstance(path, str) or not os.path.isfile(path):
        return None
    script = _read(os.path.abspath(path), getattr(getattr(main, "__spec__", None), "name", None))
    if script is None:
        return None
    # A script may have a guard and still reach this loader from outside it.
    lines = _running_lines(vars(main))
    guarded = all(any(line in span for span in script.guarded_lines) for line in lines)
    return script if guarded else None


def _running_lines(module: dict[str, Any]) -> list[int]:
    """Where a module's top level stands, in any thread."""
    # No variable here may outlast the loop with a frame in it: that cycle would hold the callers.
    lines, frames = [], list(sys._current_frames().values())
    while frames:
        if frames[-1].f_code.co_name == "<module>" and frames[-1].f_globals is module:
            lines.append(frames[-1].f_lineno)
        frames += filter(None, [frames.pop().f_back])
    return lines


@functools.cache
def _read(path: str, module: str | None) -> MainScript | None:
    try:
        with tokenize.open(path) as file:
            body = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return None
    guards = [node for node in body if isinstance(node, ast.If) and _is_guard(node.test)]
    if not guards:
        return None
    lines = tuple(range(g.lineno, (g.body[-1].end_lineno or 0) + 1) for g in guards)
    inside = _bound_names([node for guard in guards for node in guard.body])
    outside = _bound_names([node for node in body if node not in guards])
    return MainScript(path, module, lines, frozenset(outside - inside))


def _is_guard(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_guard, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _bound_names(statements: list[ast.stmt]) -> set[str]:
    names: set[str] = set()
    pending: list[ast.AST] = list(statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            pending += ast.iter_child_nodes(node)
    return names


def import_main(script: MainScript) -> None:
    """Run the script's top level under the name that multiprocessing gives it."""
    module = types.ModuleType("__mp_main__")
    module.__file__ = script.path
    if script.module:
        module.__package__ = script.module.rpartition(".")[0]
        module.__spec__ = importlib.util.spec_from_file_location(script.module, script.path)
    for name in MAIN_MODULES:
        sys.modules[name] = module
    loader = SourceFileLoader("__mp_main__", script.path)
    code = loader.source_to_code(loader.get_data(script.path), script.path)
    # This makes multiprocessing refuse to start processes from here.
    with attribute_set(multiprocessing.current_process(), "_inheriting", True):
        exec(code, vars(module))
