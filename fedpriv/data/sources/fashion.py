"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; © Zalando SE, MIT licence), in full and in miniature."""

import hashlib
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.core.files import atomic_path
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import DataRequest, Examples, FederatedData
from fedpriv.data.files import read_bytes
from fedpriv.data.split import federate

CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
MEAN, STD = 0.286, 0.353
"""The published constants, so that nothing is learnt from the clients' images."""
TRAINING_IMAGES = 60_000
MINI_ASSET = "fashion_mini.npz"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
PUBLISHER_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
"""SHA-256 of each file once unpacked, since Debian compresses them anew."""
_MOST_BYTES = 48_000_000


class _Fashion(ABC):
    @abstractmethod
    def _sets(self) -> tuple[Examples, Examples]: ...

    def load(self, request: DataRequest) -> FederatedData:
        train, test = self._sets()
        task = TaskSpec("classification", train.x.shape[1:], len(CLASSES), CLASSES)
        return federate(train, task, request, test=test)

    def read(self, schema: dict[str, Any] | None, *, labelled: bool = True) -> Examples:
        train = self._training_set()
        return train if labelled else Examples(train.x, train.y[:0])

    def pixel_scale(self) -> tuple[float, float]:
        return MEAN, STD

    def _training_set(self) -> Examples:
        return self._sets()[0]


@dataclass(frozen=True)
class FashionMini(_Fashion):
    """All 70,000 images at 14×14 pixels and 16 grey levels. It ships in the package."""

    def _sets(self) -> tuple[Examples, Examples]:
        asset = resources.files("fedpriv.data") / "assets" / MINI_ASSET
        with asset.open("rb") as file, np.load(file) as arrays:
            packed, y = arrays["pixels"], arrays["labels"].astype(np.int64)
        byte = np.arange(256)
        pixel_pairs = _normalised(np.stack([byte >> 4, byte & 15], axis=1), levels=15)
        x = pixel_pairs.view(np.uint64)[packed, 0].view(np.float32).reshape(-1, 1, 14, 14)
        split = TRAINING_IMAGES
        return Examples(x[:split], y[:split]), Examples(x[split:], y[split:])


@dataclass(frozen=True)
class FashionMnist(_Fashion):
    """The full 28×28 images: from `path`, else Debian's package, else the cache that a download fills."""

    path: str | None = None
    download: bool = False
    url: str = PUBLISHER_URL

    def __post_init__(self) -> None:
        require(
            self.url.startswith(("https://", "http://")),
            f"data.url={self.url} is not a web address: start it with https://, or use data.path.",
        )

    def _sets(self) -> tuple[Examples, Examples]:
        return self._training_set(), self._examples("t10k")

    def _training_set(self) -> Examples:
        return self._examples("train")

    def raw(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The uint8 images [n, 1, 28, 28] and labels of `train` or `t10k`."""
        images = np.frombuffer(self._content(f"{split}-images-idx3-ubyte"), np.uint8, offset=16)
        labels = np.frombuffer(self._content(f"{split}-labels-idx1-ubyte"), np.uint8, offset=8)
        return images.reshape(-1, 1, 28, 28), labels

    def _examples(self, split: str) -> Examples:
        images, labels = self.raw(split)
        return Examples(_normalised(images, levels=255), labels.astype(np.int64))

    def _content(self, name: str) -> bytes:
        folders = [Path(self.path).expanduser()] if self.path else [DEBIAN_FOLDER, _cache_folder()]
        for file in (folder / (name + suffix) for folder in folders for suffix in (".gz", "")):
            if file.is_file():
                return _verified(
                    file, name, f"{file} is damaged or is not Fashion-MNIST: delete or replace it."
                )
        require(
            self.download,
            f"Fashion-MNIST's {name}.gz is not in {' or '.join(map(str, folders))}: set data.download=true "
            "(31 MB), point data.path at a folder with the four files, or use data=fashion_mini.",
        )
        return _download(f"{self.url.rstrip('/')}/{name}.gz", name, folders[-1])


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedpriv" / "fashion_mnist"


def _verified(file: Path, name: str, complaint: str) -> bytes:
    try:
        content = read_bytes(file, lambda _, size: require(size <= _MOST_BYTES, "It is too large."))
    except InputError as error:
        raise InputError(f"{complaint} ({error})") from None
    require(hashlib.sha256(content).hexdigest() == CHECKSUMS[name], complaint)
    return content


def _download(url: str, name: str, folder: Path) -> bytes:
    """Only a complete file with the right checksum ever appears in `folder`."""
    import http.client
    import urllib.request

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_path(folder / f"{name}.gz") as draft, urllib.request.urlopen(url, timeout=30) as response:
            draft.write_bytes(response.read(_MOST_BYTES))
            return _verified(
                draft, name, f"{url} failed its checksum: try again, or set data.url to a mirror."
            )
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {url} to {folder} ({error}): set data.url, or data.path to a copy."
        ) from None


def _normalised(pixels: np.ndarray, levels: int) -> np.ndarray:
    x = pixels.astype(np.float32)
    x /= levels
    x -= MEAN
    x /= STD
    return x
