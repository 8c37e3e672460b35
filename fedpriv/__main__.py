"""`python -m fedpriv` is the `fedpriv` command."""

import sys

from fedpriv.cli import main

if __name__ == "__main__":
    sys.exit(main())
