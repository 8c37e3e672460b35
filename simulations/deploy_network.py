"""Three devices in network namespaces of their own: their cost, and training under packet loss and a partition.

    unshare --net --map-root-user python simulations/deploy_network.py OUTPUT

Each device's link is a pair of TUN interfaces joined by this process, which counts packets and drops some.
It needs Linux, iproute2, nsenter and nginx, and writes OUTPUT/results.json.
"""

import argparse
import contextlib
import fcntl
import json
import os
import random
import select
import statistics
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedpriv.deploy.device.ledger import open_ledger
from fedpriv.deploy.processes import Child, module
from fedpriv.deploy.server.federation import Federation

SERVER = "10.77.0.1"
NAMES = ("north", "south", "east")
DATA = ("data=synthetic", "data.features=784", "data.examples_per_client=500")
LOSS = 0.05
_SET_INTERFACE, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def shell(command: str) -> None:
    subprocess.run(["sh", "-ec", command], check=True)


def until(holds: Callable[[], object], seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            sys.exit("Gave up waiting: see the logs in the output folder.")
        time.sleep(0.2)


def tun(name: str) -> int:
    handle = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(handle, _SET_INTERFACE, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    return handle


class Site:
    """A device in its own namespace, and the wire to it."""

    def __init__(self, number: int, output: Path, stack: contextlib.ExitStack) -> None:
        name = NAMES[number]
        self.state, self.log = output / name, output / f"{name}.log"
        self.loss, self.bytes, self.dropped = 0.0, {"up": 0, "down": 0}, 0
        holder = Child(["unshare", "--net", "sleep", "infinity"])
        stack.callback(holder.stop)
        until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        near, far, inside = tun(f"near{number}"), tun(f"far{number}"), f"nsenter -t {holder.pid} --net"
        address = f"10.77.{number + 1}.2"
        shell(
            f"ip link set far{number} netns {holder.pid}; ip link set near{number} up;"
            f"ip route add {address} dev near{number}; {inside} ip addr add {address} dev far{number};"
            f"{inside} ip link set far{number} up; {inside} ip route add {SERVER} dev far{number}"
        )
        threading.Thread(target=self._relay, args=(near, far, random.Random(number)), daemon=True).start()
        own = ("--state", self.state, *DATA, f"data.client_id={number}", "policy.epsilon=20")
        command = module("fedpriv", "deploy", "device", output / f"{name}.bundle", *own)
        self.process = Child([*inside.split(), *command], self.log, environment={"OMP_NUM_THREADS": "1"})
        stack.callback(self.process.stop)

    def _relay(self, near: int, far: int, chance: random.Random) -> None:
        while True:
            for end in select.select([near, far], [], [])[0]:
                with contextlib.suppress(OSError):
                    packet = os.read(end, 1 << 16)
                    self.bytes["up" if end == far else "down"] += len(packet)
                    if chance.random() < self.loss:
                        self.dropped += 1
                    else:
                        os.write(near if end == far else far, packet)

    def updates(self) -> int:
        with open_ledger(self.state) as ledger:
            return ledger.costs().total()

    def _stats(self, name: str) -> list[str]:
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [Path(f"/proc/{one}/{name}").read_text() for one in (pid, *children)]

    def megabytes(self, kind: str) -> int:
        """VmRSS or VmHWM, over both of its processes."""
        return round(sum(int(text.split(f"{kind}:")[1].split()[0]) for text in self._stats("status")) / 1024)

    def counters(self) -> dict[str, float]:
        ticks = sum(
            int(value) for text in self._stats("stat") for value in text.rpartition(")")[2].split()[11:13]
        )
        traffic = {f"kB_{way}": count / 1000 for way, count in self.bytes.items()}
        return {**traffic, "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK")}


class Submitted:
    def __init__(self, output: Path, name: str, *settings: str) -> None:
        self.folder = output / name
        keys = (*DATA, "model=mlp", *settings, f"output={self.folder}")
        self.process = Child(
            module("fedpriv", "deploy", "run", output / "fed", *keys), output / f"{name}.log"
        )

    def rounds(self) -> list[dict[str, Any]]:
        path = self.folder / "diagnostics.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def await_round(self, number: int) -> None:
        until(lambda: len(self.rounds()) >= number or self.process.status is not None)

    def summary(self) -> dict[str, Any]:
        self.process.wait()
        return json.loads((self.folder / "summary.json").read_text())


def rates(site: Site, before: dict[str, float], count: float) -> dict[str, float]:
    return {key: round((value - before[key]) / count, 2) for key, value in site.counters().items()}


def cost(output: Path, site: Site, name: str, *settings: str) -> dict[str, Any]:
    """Of a round, leaving out the first."""
    run = Submitted(output, name, *settings, "rounds=4")
    run.await_round(1)
    before = site.counters()
    run.await_round(4)
    found = rates(site, before, 3)
    seconds = statistics.median(row["seconds"] for row in run.rounds()[1:])
    run.summary()
    weights = json.loads((run.folder / "statement.json").read_text())["trainable_weights"]
    return {"weights": weights, "seconds": round(seconds, 2), **found, "load": round(os.getloadavg()[0], 1)}


def faults(output: Path, sites: list[Site]) -> dict[str, Any]:
    """Every link loses packets throughout. One is cut after round 1, and mended after round 3."""
    before = [site.updates() for site in sites]
    for site in sites:
        site.loss = LOSS
    run = Submitted(output, "faults", "privacy=distributed", "rounds=10", "--deadline", "60")
    run.await_round(1)
    sites[-1].loss = 1.0
    run.await_round(3)
    sites[-1].loss = LOSS
    summary = run.summary()
    return {
        **{key: summary[key] for key in ("status", "rounds", "abandoned_rounds", "guarantees")},
        "answered": [row["answered"] for row in run.rounds()],
        "seconds": [round(row["seconds"], 1) for row in run.rounds()],
        "updates_charged": [site.updates() - count for site, count in zip(sites, before, strict=True)],
        "packets_dropped": [site.dropped for site in sites],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output.absolute()
    if subprocess.run(["ip", "route"], capture_output=True, check=True).stdout or os.geteuid():
        sys.exit(
            "This changes the network, so give it one of its own: start it under `unshare --net --map-root-user`."
        )
    shell(f"ip link set lo up; ip addr add {SERVER} dev lo")
    Federation.create(output / "fed", f"{SERVER}:8443").enrol(NAMES, output)
    with contextlib.ExitStack() as stack:
        stack.callback(
            Child(module("fedpriv", "deploy", "server", output / "fed"), output / "server.log").stop
        )
        sites = [Site(number, output, stack) for number in range(len(NAMES))]
        until(lambda: all("Connected" in site.log.read_text() for site in sites))
        time.sleep(20)  # until the polling has slowed down
        first, before = sites[0], sites[0].counters()
        time.sleep(30)
        results: dict[str, Any] = {
            "idle_minute": rates(first, before, 0.5),
            "idle_MB": first.megabytes("VmRSS"),
        }
        results["protocol"] = cost(output, first, "protocol")
        results["plain"] = cost(output, first, "plain", "privacy=local", "secagg=none")
        results["peak_MB"] = first.megabytes("VmHWM")
        results["faults"] = faults(output, sites)
    (output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
