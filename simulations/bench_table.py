"""How loading a table scales: CPU time and peak memory at 100,000 and 1,000,000 rows, ten rows a user.

Run it with `python simulations/bench_table.py`. Each step has a process of its own, so that peaks do not mix.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import DataRequest
from fedpriv.data.partitions import NaturalOrDirichlet
from fedpriv.data.sources.table import Table

SIZES = (100_000, 1_000_000)


def write_table(path: Path, rows: int) -> None:
    """A user id, six numbers, a date, three categories and a label."""
    rng = np.random.default_rng(0)
    columns: dict[str, np.ndarray] = {"user": np.char.add("u", (rng.permutation(rows) // 10).astype(str))}
    columns |= {f"amount{i}": rng.lognormal(3, 1, rows).round(4) for i in range(4)}
    columns |= {f"count{i}": rng.poisson(20, rows) for i in range(2)}
    columns["day"] = np.datetime64("2020-01-01") + rng.integers(0, 1500, rows)
    columns |= {f"kind{i}": rng.choice(list("abcdefgh"), rows) for i in range(3)}
    columns["label"] = rng.choice(["no", "yes"], rows)
    csv.write_csv(pa.table(columns), path)


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds, and the peak resident megabytes of the whole process."""
    start = time.process_time()
    Table(str(path), label="label", user="user").load(
        DataRequest(None, NaturalOrDirichlet(), None, PublicStream.from_seed(0))
    )
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    print("| Rows | Users | File (MB) | CPU time (s) | Peak memory (MB) |\n|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for rows in SIZES:
            path = Path(folder) / f"{rows}.csv"
            pool.submit(write_table, path, rows).result()
            size = path.stat().st_size / 1e6
            seconds, peak = pool.submit(measure, path).result()
            print(f"| {rows:,} | {rows // 10:,} | {size:.0f} | {seconds:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
