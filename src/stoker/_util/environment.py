"""The environment variable that turns stoker off."""

import os


def is_disabled() -> bool:
    return os.environ.get("STOKER_DISABLE", "").strip().lower() not in ("", "0", "false", "no")
