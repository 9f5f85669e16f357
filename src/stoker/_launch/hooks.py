"""Carries hooks into every Python process of a command, through its environment.

A hook is "module:function". It is called as the interpreter starts, so it should import little
and leave the rest to `after_import`. A forked process inherits what the hook did.
"""

import os
import pkgutil
import sys
from collections.abc import Callable, Mapping

import wrapt

_HOOKS = "STOKER_HOOKS"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def hooked_environment(hook: str, variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return this environment plus `variables`, with `hook` after any hooks that it has."""
    environment = {**os.environ, **(variables or {})}
    hooks = [*environment.get(_HOOKS, "").split(), hook]
    environment[_HOOKS] = " ".join(dict.fromkeys(hooks))
    environment["STOKER_WRAPT"] = wrapt.__file__  # For an interpreter that lacks it.
    path = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join([_SITE, *(one for one in path if one != _SITE)])
    return environment


def run_hooks() -> None:
    for hook in os.environ.get(_HOOKS, "").split():
        _call(lambda hook=hook: pkgutil.resolve_name(hook)(), hook)  # type: ignore[misc]


def after_import(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the module `name` has been run: now, if it is already imported.

    Modules that are importing `name` at that moment are still incomplete. An error in `callback`
    is printed, and breaks no import.
    """
    wrapt.register_post_import_hook(lambda _: _call(callback, f"the hook on {name}"), name)


def _call(callback: Callable[[], object], name: str) -> None:
    try:
        callback()
    except Exception as error:  # The user's program matters more than the hook.
        print(f"stoker: {name} failed in process {os.getpid()}: {error!r}", file=sys.stderr)
