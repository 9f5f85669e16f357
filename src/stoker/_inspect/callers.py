"""Finding the line of the user's own code that led to a call."""

import os
import sys
from traceback import walk_stack

from stoker._inspect.user_code import installed_package, is_users_file


def calling_line() -> tuple[str, int]:
    """The innermost line of the user's code, or else of a library that is built on torch.

    A package's `__init__.py` has factories that make all its loaders, so their caller says more.
    """
    lines = [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe(1))]
    own = [one for one in lines if is_users_file(one[0])]
    own = own or [
        one for one in lines if installed_package(one[0]) not in (None, "torch", "stoker")
    ]
    named = (one for one in own if os.path.basename(one[0]) != "__init__.py")
    return next(named, own[0] if own else lines[-1])
