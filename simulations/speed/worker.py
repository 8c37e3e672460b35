"""Measures some jobs in a fresh process: `python -m speed.worker ORDER.json`."""

import importlib
import json
import sys
from pathlib import Path

from speed.workloads import Bench, Job

MODULES = {
    "fedpriv": "ours",
    "floor": "floor",
    "pfl": "peer_pfl",
    "flower": "peer_flower",
    "opacus": "peer_opacus",
}


def main(path: Path) -> None:
    order = json.loads(path.read_text())
    # Last, so that pfl's environment keeps its own versions and only borrows fedpriv's networks.
    sys.path += [folder for folder in order["path"] if folder not in sys.path]
    bench, results = Bench(**order["bench"]), []
    for job in (Job(**fields) for fields in order["jobs"]):
        results.append(importlib.import_module(f"speed.{MODULES[job.side]}").measure(job, bench))
        path.with_suffix(".results").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
