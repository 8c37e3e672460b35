"""`python -m fedpriv.simulate [overrides]` is `fedpriv simulate`."""

import sys

from fedpriv.cli import main

if __name__ == "__main__":
    sys.exit(main(["simulate", *sys.argv[1:]]))
