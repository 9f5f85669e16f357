"""Finding the line of the user's own code that led to a call."""

import os
import sys
import sysconfig

_FOREIGN = sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)), "<frozen"


def calling_line() -> tuple[str, int]:
    """The innermost line outside stoker and installed packages, or else the outermost of all."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        if not (file.startswith(_FOREIGN) or f"-packages{os.sep}" in file):
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
