"""`fedpriv report`: rebuilds the page of a run or a comparison from the files in its folder."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fedpriv.report import write_run_report


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("fedpriv report", description="Rebuild a folder's report.html.")
    parser.add_argument("folder", type=Path, help="the folder of a run or a comparison")
    parser.add_argument(
        "--no-diagnostics", action="store_true", help="leave out what the guarantee does not cover"
    )
    given = parser.parse_args(argv)
    print(write_run_report(given.folder.expanduser(), diagnostics=not given.no_diagnostics))
    return 0
