"""Real processes: the SuperLink, nginx and three devices, started by the commands of docker/compose.yaml.

The scenarios share one federation, and each leaves all three devices online.
"""

import contextlib
import dataclasses
import http.client
import json
import os
import shlex
import socket
import sqlite3
import ssl
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedpriv.accounting.ledger import Ledger
from fedpriv.deploy import keys
from fedpriv.deploy.bundle import Bundle
from fedpriv.deploy.processes import Child, free_port
from tests.deploy.composed import DEVICES, PATH, ROOT, TOOLS, Composed, family, until
from tests.support import simulate


@pytest.fixture(scope="module")
def fed(tmp_path_factory):
    with contextlib.closing(Composed(tmp_path_factory.mktemp("compose"))) as composed:
        assert composed.start("setup").wait() == 0, composed.log("setup")
        composed.start("server")
        for name, limit in zip(DEVICES, (50, 50, 6), strict=True):
            composed.start(name, f"policy.epsilon={limit}")
        composed.await_devices()
        yield composed


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def charges(folder):
    with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite", timeout=60)) as db:
        return db.execute("SELECT * FROM charges").fetchall()


def assert_same_model(*folders):
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in folders), atol=1e-5, rtol=0
    )


def test_central_dp_completes_and_every_party_has_its_ledger(fed):
    before = fed.sent()
    assert fed.run("central", "rounds=2", "privacy.epsilon=1").wait() == 0, fed.log("central")
    found = summary(fed.runs / "central")
    assert (found["status"], found["rounds"], found["abandoned_rounds"]) == ("completed", 2, 0)
    (guarantee,) = found["guarantees"]
    assert 0.99 < guarantee["epsilon"] <= 1 and guarantee["adjacency"] == "zero_out"
    assert "name: protocol" in (fed.runs / "central" / "config.yaml").read_text()
    assert (fed.runs / "central" / "report.html").exists()
    assert fed.sent() == {name: count + 2 for name, count in before.items()}
    assert [fed.healthy(name) for name in ("server", "north")] == [True, True]
    loaded = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in fed.processes("north"))
    assert "/torch/" in loaded and "/ray/" not in loaded and "/matplotlib/" not in loaded


def test_only_the_fleet_routes_are_exposed(fed):
    def status(port, path, method="POST"):
        trusting = ssl.create_default_context(cafile=fed.folder / "authority.crt")
        with contextlib.closing(
            http.client.HTTPSConnection("127.0.0.1", port, context=trusting)
        ) as connection:
            connection.request(method, path, b"", {"content-type": "application/protobuf"})
            return connection.getresponse().status

    link = json.loads((fed.folder / "link.json").read_text())["port"]
    assert status(link, "/v1/control/list-nodes") == 200  # Flower's own port asks for no login
    assert status(fed.port, "/v1/fleet/pull-messages") == 401  # passed on, and refused for want of a key
    for path in (
        "/v1/control/list-nodes",
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/../control/list-nodes",
        "/v1/fleet/pull-messages/%2e%2e/%2e%2e/control/list-nodes",
    ):
        assert status(fed.port, path) == 404, path
    assert status(fed.port, "/v1/control/list-nodes/../../fleet/pull-messages") == 401
    assert status(fed.port, "/docs", "GET") == 404


def test_an_unenrolled_key_and_a_revoked_key_are_refused(fed):
    def device(name):
        return fed.deploy(
            name, "device", fed.root / f"{name}.bundle", "--state", fed.root / name, "data=synthetic"
        )

    assert fed.deploy("enrol", "enrol", fed.folder, "west", "--output", fed.root).wait() == 0
    unknown = keys.private_pem(keys.device_key())
    dataclasses.replace(Bundle.read(fed.root / "west.bundle"), key=unknown).write(
        fed.root / "stranger.bundle"
    )
    west, stranger = device("west"), device("stranger")
    until(lambda: "refused this device" in fed.log("stranger"))
    stranger.stop()
    assert "Connected" not in fed.log("stranger")

    until(lambda: "Connected" in fed.log("west"))
    assert fed.deploy("revoke", "revoke", fed.folder, "west").wait() == 0
    until(lambda: "refused this device" in fed.log("west").partition("Connected")[2])
    west.stop()
    assert fed.log("west").count("Connected") == 1


def test_distributed_dp_outlives_a_device_killed_mid_round(fed):
    before = fed.sent()
    # A device that dies halfway through an upload costs the round its whole deadline.
    run = fed.run("distributed", "privacy=distributed", "rounds=2", "privacy.epsilon=1", "--deadline", "40")
    until(lambda: fed.sent()["east"] > before["east"], pause=0.01)
    fed.kill("east")
    kept = fed.ledger_rows("east")
    # Started any sooner, it can be back in time to answer, and the server never has to do without it.
    until(lambda: "No answer from east" in fed.log("distributed") or run.status is not None)
    fed.start("east")
    assert run.wait() == 0, fed.log("distributed")
    assert "No answer from east" in fed.log("distributed")
    found = summary(fed.runs / "distributed")
    assert (found["status"], found["rounds"], found["abandoned_rounds"]) == ("completed", 2, 0)
    assert [(g["observer"], g["epsilon"] <= 1) for g in found["guarantees"]] == [
        ("server", True),
        ("others", True),
    ]

    fed.await_devices()
    assert fed.ledger_rows("east")[: len(kept)] == kept
    assert "Spent ε" in fed.log("east") and "ε = 6," in fed.log("east")  # its policy came back too


def test_a_killed_server_continues_with_epsilon_intact(fed):
    before, folder = fed.sent(), fed.runs / "crash"
    run = fed.run("crash", "privacy=local", "rounds=4", "privacy.epsilon=1")
    until(lambda: fed.sent()["north"] >= before["north"] + 2, pause=0.01)
    fed.kill("server")
    paid = charges(folder)
    assert 2 <= len(paid) < 4 and not fed.healthy("server")
    fed.start("server")
    assert run.wait() == 0, fed.log("crash")
    assert f"Resumes  after round {len(paid)}" in fed.log("crash")
    assert charges(folder)[: len(paid)] == paid and len(charges(folder)) == 4
    with Ledger(folder / "ledger.sqlite") as ledger:
        assert 0.99 < ledger.guarantees()[0].epsilon == summary(folder)["guarantees"][0]["epsilon"] <= 1
    assert all(count <= before[name] + 4 for name, count in fed.sent().items())
    assert fed.sent()["north"] >= before["north"] + 3
    fed.await_devices()


def test_a_device_out_of_budget_declines_in_this_run_and_the_next(fed):
    before = fed.sent()
    costly = "privacy=local", "secagg=none", "privacy.noise_multiplier=2", "privacy.epsilon=null"
    assert fed.run("costly", *costly, "rounds=3").wait() == 0, fed.log("costly")
    assert "east declined: its lifetime privacy budget" in fed.log("costly")
    assert fed.run("again", *costly, "rounds=1").wait() == 0, fed.log("again")
    assert "east declined: its lifetime privacy budget" in fed.log("again")
    assert {name: count - before[name] for name, count in fed.sent().items()} == {
        "north": 4,
        "south": 4,
        "east": 1,
    }


def test_a_run_that_every_device_refuses_fails(fed):
    before = fed.sent()
    assert fed.run("bare", "privacy=none").wait() == 1
    assert "3 declined, as its policy does not accept this privacy mode" in fed.log("bare")
    assert summary(fed.runs / "bare")["status"] == "failed" and fed.sent() == before


def test_the_demo_without_noise_gives_the_simulation_s_model_and_cleans_up(tmp_path):
    settings = ("client=3", "rounds=2", "privacy=none", "seed=5", "partition=shards", "train.batch_size=500")
    (scratch := tmp_path / "scratch").mkdir()
    command = [str(TOOLS / "fedpriv"), "deploy", "demo", *settings, f"output={tmp_path / 'real'}"]
    demo, started = Child(command, tmp_path / "log", environment={"TMPDIR": str(scratch)}), set()
    try:
        until(lambda: started.update(family(demo.pid)) or demo.status is not None)
    finally:
        demo.stop()
    assert demo.status == 0, (tmp_path / "log").read_text()
    assert len(started) >= 6 and not any(map(family, started))
    assert not list(scratch.glob("fedpriv*"))
    simulated = simulate(tmp_path / "simulated", *settings, base=("runtime=inprocess",))
    assert simulated.summary["accuracy"] > 0.3
    assert_same_model(tmp_path / "real", tmp_path / "simulated")


@pytest.mark.slow
def test_flwr_run_gives_the_ledger_and_model_of_inprocess(tmp_path):
    pytest.importorskip("ray")
    settings = ("data=synthetic", "client=4", "cohort=3", "rounds=2", "seed=3", "privacy=local")
    port = free_port()
    (tmp_path / "config.toml").write_text(
        f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    environment = {
        "FLWR_HOME": str(tmp_path),
        "HOME": str(tmp_path),
        "PATH": PATH,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [str(TOOLS / "flower-superlink"), "--insecure", "--simulation", "--port", str(port)]
    link = Child(command, tmp_path / "link.log", environment=environment)
    try:
        while link.status is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.3)
        overrides = shlex.join([*settings, f"output={tmp_path / 'flower'}"])
        nodes = "num-supernodes=4 client-resources-num-cpus=1 init-args-num-cpus=1"
        options = ["--stream", "--run-config", f'overrides="{overrides}"', "--federation-config", nodes]
        done = subprocess.run(
            [TOOLS / "flwr", "run", ROOT / "simulations" / "flower_app", "here", *options],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
    finally:
        link.stop()
    assert "Completed 2 rounds" in done.stdout, done.stdout + done.stderr

    simulate(tmp_path / "plain", *settings, base=("runtime=inprocess",))
    assert (
        charges(tmp_path / "flower") == charges(tmp_path / "plain") and len(charges(tmp_path / "plain")) == 2
    )
    assert_same_model(tmp_path / "flower", tmp_path / "plain")
    assert (tmp_path / "flower" / "report.html").exists()
