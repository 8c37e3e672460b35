"""Make the asset behind `data=fashion_mini` from Debian's `dataset-fashion-mnist` package.

Each 2×2 square of pixels is averaged and rounded to one of 16 levels, and two pixels share a byte.
The arithmetic is in integers, so every machine makes the same arrays.

    python simulations/make_fashion_mini.py [--path FOLDER] [--output FILE]
"""

import argparse
from pathlib import Path

import numpy as np

from fedpriv.data.sources.fashion import MINI_ASSET, FashionMnist

ASSET = Path(__file__).resolve().parents[1] / "fedpriv" / "data" / "assets" / MINI_ASSET


def shrink(images: np.ndarray) -> np.ndarray:
    """uint8 [n, 1, 28, 28] → uint8 [n, 98], the first pixel of each pair in the high four bits."""
    squares = images.reshape(-1, 14, 2, 14, 2).sum(axis=(2, 4), dtype=np.uint16)
    step = 4 * 255 // 15
    pairs = ((squares + step // 2) // step).astype(np.uint8).reshape(-1, 98, 2)
    return pairs[..., 0] << 4 | pairs[..., 1]


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the asset behind data=fashion_mini.")
    parser.add_argument("--path", help="a folder with the four Fashion-MNIST files (default: Debian's)")
    parser.add_argument("--output", type=Path, default=ASSET)
    arguments = parser.parse_args()
    source = FashionMnist(arguments.path)
    images, labels = (
        np.concatenate(both) for both in zip(source.raw("train"), source.raw("t10k"), strict=True)
    )
    np.savez_compressed(arguments.output, pixels=shrink(images), labels=labels)
    print(f"Wrote {len(labels):,} images to {arguments.output} ({arguments.output.stat().st_size:,} bytes).")


if __name__ == "__main__":
    main()
