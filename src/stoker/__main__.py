"""`python -m stoker`."""

import sys

from stoker._cli import main

if __name__ == "__main__":
    sys.exit(main())
