"""Shows that fedpriv attempts no connection beyond loopback by its own doing.

    unshare --net --map-root-user sh -c 'ip link set lo up && python simulations/outside_connections.py'

Each job runs under strace, with an empty home folder and none of the variables that silence Flower or Ray.
It refuses to start where any other network exists, so that a fault could reach nothing.
"""

import argparse
import ipaddress
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

JOBS = {
    "simulate": "simulate client=1000",
    "compare": "compare privacy=central,local seeds=2 rounds=5",
    "deploy": "deploy demo client=3 rounds=1",
}
_ADDRESS = re.compile(r'htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def only_loopback() -> bool:
    """Whether no route leads anywhere else."""
    four, six = Path("/proc/net/route"), Path("/proc/net/ipv6_route")
    if not four.exists():
        return False
    devices = [line.split()[0] for line in four.read_text().splitlines()[1:]]
    devices += [line.split()[-1] for line in six.read_text().splitlines()] if six.exists() else []
    return set(devices) <= {"lo"}


def traced(
    command: Sequence[str], folder: Path, **variables: str
) -> tuple[subprocess.CompletedProcess[str], int, set[str]]:
    """The finished command, how many addresses it used, and those beyond loopback. A name lookup counts as one."""
    (home := folder / "home").mkdir()
    log = folder / "strace.log"
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmmsg",
        "-e",
        "signal=none",
        "-o",
        str(log),
    ]
    clean = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", **variables}
    done = subprocess.run(
        [*trace, *command], cwd=folder, env=clean, capture_output=True, text=True, timeout=900, check=False
    )
    used = _ADDRESS.findall(log.read_text(errors="replace"))
    return done, len(used), {f"{host}:{port}" for port, host in used if port == "53" or not _local(host)}


def _local(host: str) -> bool:
    address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    return address.is_loopback or address.is_unspecified


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    jobs, failed = parser.parse_args().jobs, False
    if not only_loopback():
        sys.exit("Run this in a network namespace that has only loopback: see --help.")
    for name in jobs:
        with tempfile.TemporaryDirectory() as folder:
            done, count, outside = traced(
                [sys.executable, "-m", "fedpriv", *JOBS[name].split(), "output=out"], Path(folder)
            )
        print(
            f"{name}: exit {done.returncode}, {count} connections, beyond loopback: {sorted(outside) or 'none'}"
        )
        failed |= bool(outside or done.returncode)
    sys.exit(failed)


if __name__ == "__main__":
    main()
