"""Finding the line of the user's own code that led to a call."""

import sys

from stoker._inspect.user_code import is_users_file


def calling_line() -> tuple[str, int]:
    """The innermost line of the user's code, or else the outermost of all."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
