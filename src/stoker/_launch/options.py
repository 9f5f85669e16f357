"""The environment variables through which a user or `stoker run` steers every loader."""

import json
import os
from typing import Any

OPTIONS_VARIABLE = "STOKER_RUN_OPTIONS"
LAUNCHER_VARIABLE = "STOKER_RUN_PID"


def run_options() -> dict[str, Any]:
    """The flags that `stoker run` was given."""
    return json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")


def is_disabled() -> bool:
    """Whether STOKER_DISABLE asks for torch's engine everywhere."""
    return os.environ.get("STOKER_DISABLE", "").strip().lower() not in ("", "0", "false", "no")
