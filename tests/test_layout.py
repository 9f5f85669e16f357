"""The rules of the source's layout that import-linter does not hold."""

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

import stoker
from stoker import _cli, _compat, _integrations
from stoker._speedups.runtime import registry

SOURCE = Path(stoker.__file__).parent
TREES = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}
CLASSES = [n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]


def test_no_class_name_is_used_twice():
    counts = Counter(node.name.lstrip("_") for node in CLASSES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_module_and_class_has_a_docstring():
    assert [path for path, tree in TREES.items() if not ast.get_docstring(tree)] == []
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []


def test_modules_that_are_named_in_strings_exist():
    names = {
        *(f"stoker.{home}" for home in (*stoker._HOMES.values(), *_compat._STORED_PATHS.values())),
        *(f"stoker.{module}" for module, _, _ in _cli._COMMANDS.values()),
        *(f"stoker._integrations.{name}" for name in _integrations._ADAPTERS.values()),
        *(f"stoker._speedups.libraries.{name}" for name in registry.LIBRARIES.values()),
    }
    for path in TREES:
        names.update(re.findall(r'"(stoker\._[\w.]+)"', path.read_text("utf-8")))
    assert [name for name in sorted(names) if importlib.util.find_spec(name) is None] == []
