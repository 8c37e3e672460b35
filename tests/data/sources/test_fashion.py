import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from fedpriv.data.sources import fashion
from simulations.make_fashion_mini import ASSET, shrink
from tests.data.helpers import load, packed, source, write


def test_the_miniature_set_is_whole_and_normalised():
    data = load("fashion_mini")
    assert (data.clients.population, data.clients.examples) == (1000, 60_000)
    assert data.held_out.x.shape == (10_000, 1, 14, 14)
    assert data.held_out.x.dtype == np.float32
    assert np.bincount(data.held_out.y).tolist() == [1000] * 10
    assert len(np.unique(data.held_out.x[:100])) == 16
    assert abs(data.held_out.x.mean()) < 0.01
    assert data.caveats == ()
    assert "Zalando" in ASSET.with_suffix(".LICENSE.txt").read_text()


@pytest.mark.skipif(not fashion.DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_miniature_images_are_the_full_ones_shrunk():
    images, labels = fashion.FashionMnist().raw("t10k")
    with np.load(ASSET) as asset:
        assert np.array_equal(asset["pixels"][60_000:], shrink(images))
    mini = load("fashion_mini").held_out
    pooled = images[:50].reshape(-1, 1, 14, 2, 14, 2).mean(axis=(3, 5)) / 255
    assert np.abs(mini.x[:50] * fashion.STD + fashion.MEAN - pooled).max() < 1 / 30 + 1e-6
    assert np.array_equal(mini.y, labels)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server with four tiny files that stand in for the real ones, and no other copy of them."""
    for split in ("train", "t10k"):
        files = {"images-idx3": bytes(16) + b"\xff" * 3 * 784, "labels-idx1": bytes(8) + b"\0\1\2"}
        for kind, content in files.items():
            write(tmp_path / "site" / f"{split}-{kind}-ubyte.gz", packed(content))
            monkeypatch.setitem(
                fashion.CHECKSUMS, f"{split}-{kind}-ubyte", hashlib.sha256(content).hexdigest()
            )
    monkeypatch.setattr(fashion, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_happens_only_on_request_and_is_cached(mirror, tmp_path):
    with pytest.raises(InputError, match=r"data\.download=true"):
        load("fashion_mnist", url=mirror)
    assert not (tmp_path / "cache").exists()
    downloaded = load("fashion_mnist", url=mirror, download=True)
    assert downloaded.task.input_shape == (1, 28, 28)
    assert load("fashion_mnist", url=mirror).clients.fingerprint() == downloaded.clients.fingerprint()


@pytest.mark.parametrize("content", [packed(b"other"), b"<html>", packed(bytes(999))[:-9], None])
def test_a_bad_download_is_refused_and_not_kept(mirror, tmp_path, content):
    file = tmp_path / "site" / "train-images-idx3-ubyte.gz"
    file.unlink() if content is None else write(file, content)
    with pytest.raises(InputError, match=r"data\.url"):
        load("fashion_mnist", url=mirror, download=True)
    assert not list((tmp_path / "cache" / "fedpriv" / "fashion_mnist").iterdir())


def test_a_folder_is_read_and_checked(mirror, tmp_path):
    full = source("fashion_mnist", path=tmp_path / "site", url=mirror)
    assert full.read(None).y.tolist() == [0, 1, 2]
    assert len(full.read(None, labelled=False).y) == 0
    write(tmp_path / "site" / "train-labels-idx1-ubyte.gz", packed(bytes(11)))
    with pytest.raises(InputError, match="damaged"):
        full.read(None)
