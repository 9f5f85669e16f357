"""The doctor's part inside each watched process: it measures, and judges nothing."""

import time

IMPORTED_AT = time.monotonic()  # Under `stoker doctor`, that is when the interpreter started.
