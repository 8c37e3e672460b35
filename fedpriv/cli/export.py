"""`fedpriv export`: bundles a run for a privacy officer, or checks such a bundle."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from fedpriv.core.errors import require


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "fedpriv export",
        description="Bundle a run's statement, ledger, config, versions and audit in a ZIP file.",
    )
    parser.add_argument("path", type=Path, metavar="RUN", help="a run folder; with --verify, an export")
    parser.add_argument(
        "--audit", type=Path, metavar="DIR", help="an audit of the run's settings (RUN/audit)"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="the file to write (RUN/export.zip)")
    parser.add_argument(
        "--verify", action="store_true", help="check an export, and recompute its ε from its events"
    )
    given = parser.parse_args(argv)

    from fedpriv.audit import export, stored
    from fedpriv.planning.statement import exception_lines
    from fedpriv.report.page import write_file

    path = given.path.expanduser()
    if given.verify:
        require(
            not (given.audit or given.output),
            "--verify takes only the export: leave out --audit and --output.",
        )
        found, done = (
            export.verify(path),
            "Every file matches the manifest, and the events give the stated ε.",
        )
    else:
        own, beside = path / "export.zip", path / stored.BESIDE_RUN
        output = (given.output or own).expanduser()
        require(
            output == own or not output.exists(), f"--output {output} exists: choose another, or remove it."
        )
        audit = given.audit.expanduser() if given.audit else beside if beside.is_dir() else None
        content = export.bundle(path, audit)
        found, done = export.verify(io.BytesIO(content)), f"Export: {write_file(output, content)}"
    print("\n".join(f"{g} ({g.method})" for g in found.guarantees) or "No privacy guarantee.")
    for line in (*exception_lines(found.guarantees), *found.notices):
        print(line)
    for line in found.faults:
        print(f"error: {line}", file=sys.stderr)
    if not found.faults:
        print(done)
    return 1 if found.faults else 0
