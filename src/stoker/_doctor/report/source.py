"""The user's source lines, and their text made safe to show."""

import linecache
import os
import re

_WIDEST = 200


def plain(text: str) -> str:
    """Replace control characters and undecodable bytes, which a terminal or a file would act on."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def lines_around(file: str | None, line: int | None, context: int = 0) -> list[tuple[int, str]]:
    if not file or not line or (file.startswith("<") and file not in linecache.cache):
        return []
    if file == "<string>":  # The doctor's own `python -c` is not the watched one's.
        return []
    lines = linecache.getlines(file)
    numbers = range(max(1, line - context), min(len(lines), line + context) + 1)
    return [(at, plain(lines[at - 1].rstrip().expandtabs(4))[:_WIDEST]) for at in numbers]


def location(file: str | None, line: int | None) -> str:
    name = file or "?"
    return plain(f"{name.removeprefix(os.getcwd() + os.sep)}:{line}")
