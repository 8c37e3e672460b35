"""Times whole rounds of fedpriv and of its peers, and prints each ratio beside its target.

    python simulations/bench_speed.py setup       once: pfl-research's own virtual environment
    python simulations/bench_speed.py OUT         writes OUT/speed.md, OUT/speed.json and the logs

docs/performance.md gives the method.
"""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from speed import environment, ours
from speed.rows import HEADER, SECTIONS
from speed.workloads import Bench, Job

from fedpriv.core.errors import InputError

HERE = Path(__file__).resolve().parent
PEERS = ("pfl", "flower", "opacus", "floor")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", metavar="OUT", help="a folder for the results, or `setup`")
    parser.add_argument("--pfl", type=Path, default=Path(".venv-pfl"), help="pfl's environment (.venv-pfl)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="some sections")
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[], help="leave these peers out")
    parser.add_argument(
        "--passes", type=int, choices=range(1, 10), default=2, help="each side keeps its best (2)"
    )
    parser.add_argument("--quick", action="store_true", help="time one round of each, to see that it runs")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of torch with CUDA.")
    return given


def processes(jobs: list[Job]) -> list[list[Job]]:
    """Jobs share a process to save its start, unless their memory is measured or they start Ray."""
    groups: dict[object, list[Job]] = {}
    for job in jobs:
        alone = job.dpsgd or job.side == "flower" or "runtime=ray" in job.overrides
        groups.setdefault(job if alone else (job.side, "data=synthetic" in job.overrides), []).append(job)
    return list(groups.values())


def measure(jobs: list[Job], bench: Bench, python: Path, log: Path) -> dict[Job, dict[str, Any]]:
    """What was measured before any failure."""
    order = Path(bench.scratch) / f"{log.stem}.json"
    fields = [dataclasses.asdict(job) for job in jobs]
    order.write_text(json.dumps({"bench": dataclasses.asdict(bench), "jobs": fields, "path": sys.path}))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)])}
    with log.open("w") as file:
        command = [str(python), "-m", "speed.worker", str(order)]
        if subprocess.run(command, stdout=file, stderr=file, env=variables, check=False).returncode:
            print(f"{jobs[0].side} failed: see {log}", file=sys.stderr)
    results = order.with_suffix(".results")
    return dict(zip(jobs, json.loads(results.read_text()) if results.exists() else [], strict=False))


def best(passes: list[dict[str, Any]]) -> dict[str, Any]:
    """A shared machine's speed drifts between one side's turn and the next, and only ever slows a round."""
    times = [result["ms"] for result in passes]
    return passes[times.index(min(times))] | {"every_ms": times}


def hardware(device: str) -> str:
    info = Path("/proc/cpuinfo")
    named = info.read_text().partition("model name")[2].partition("\n")[0] if info.exists() else ""
    cpu = named.partition(":")[2].strip() or platform.machine()
    gpu = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "flwr", "ray", "opacus"))
    return f"{os.cpu_count()} CPUs ({cpu}), torch threads: {torch.get_num_threads()}, {gpu}; {versions}, pfl 0.6."


def benchmark(given: argparse.Namespace) -> int:
    out, pfl = Path(given.out), environment.python_of(given.pfl.absolute())
    rows = [row for name in SECTIONS if name in given.only for row in SECTIONS[name]]
    jobs = list(dict.fromkeys(job for row in rows for job in row.jobs if job.side not in given.without))
    if any(job.side == "pfl" for job in jobs) and not pfl.exists():
        raise InputError(f"{given.pfl} has no Python: run `setup` first, or give --pfl or --without pfl.")
    out.mkdir(parents=True, exist_ok=True)
    passes: dict[Job, list[dict[str, Any]]] = {}
    # Inside OUT, so that the ledger's commits go to that disk.
    with tempfile.TemporaryDirectory(dir=out.absolute()) as scratch:
        bench = Bench(scratch, given.device, *((0.0, 1) if given.quick else (3.0, 4)))
        for job in {job.federation: job for job in jobs if job.side in PEERS}.values():
            ours.export(job, bench)
        groups = processes(jobs) * (1 if given.quick else given.passes)
        for index, group in enumerate(groups, start=1):
            side, started = group[0].side, time.perf_counter()
            python = pfl if side == "pfl" else Path(sys.executable)
            for job, result in measure(group, bench, python, out / f"{index:02}-{side}.log").items():
                passes.setdefault(job, []).append(result)
            print(f"{index} of {len(groups)}: {side}, {time.perf_counter() - started:.0f} s", file=sys.stderr)
    results = {job: best(found) for job, found in passes.items()}
    caution = " A quick run: these figures mean little." * given.quick
    lines = [HEADER, *(row.markdown(results) for row in rows), "", hardware(given.device) + caution]
    (out / "speed.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    raw = [dataclasses.asdict(job) | result for job, result in results.items()]
    (out / "speed.json").write_text(json.dumps({"format": 1, "measurements": raw}, indent=1))
    print(*lines, sep="\n")
    return int(len(results) < len(jobs))


def main() -> int:
    given = arguments()
    if given.out == "setup":
        environment.set_up(given.pfl)
        return 0
    try:
        return benchmark(given)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
