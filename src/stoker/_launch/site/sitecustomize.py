"""Runs the hooks that `stoker._launch.hooks` names, in any Python that starts.

That Python may be old, or have no stoker installed, and must then run as it always does.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        _run_hidden_sitecustomize()
    finally:
        if sys.version_info >= (3, 10):  # noqa: UP036
            _run_hooks(os.path.dirname(os.path.dirname(here)))


def _run_hidden_sitecustomize():  # type: () -> None
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _run_hooks(package):  # type: (str) -> None
    import importlib.util

    # A second copy of this file on the path, from a nested launcher, finds the work done.
    if "stoker._launch.hooks" in sys.modules:
        return
    files = {"wrapt": os.environ.get("STOKER_WRAPT"), "stoker": package + os.sep + "__init__.py"}
    for name, file in files.items():  # One that this Python lacks is borrowed from the launcher's.
        if file and importlib.util.find_spec(name) is None:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    importlib.import_module("stoker._launch.hooks").run_hooks()


_start()
