"""Image files in folders by class, and by user."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from annotated_types import Interval

from fedpriv.core.bounds import Positive
from fedpriv.core.errors import InputError, require
from fedpriv.data.files import check_size, files_under, optional_library
from fedpriv.data.preprocessing.records import Records, objects
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.sources.file_source import FileSource

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
"""In one file."""
PIXEL_MEAN, PIXEL_STD = 127.5, 63.75
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Pillow's own decoders. Others, such as EPS, start an outside program."""

ImageSize = Annotated[int, Interval(ge=1, le=1024)]


@dataclass(frozen=True)
class Images(FileSource):
    """The layout is never guessed: taking classes for users would protect nobody."""

    name: ClassVar[str] = "images"
    task: ClassVar[str] = "classification"

    layout: Literal["class", "user/class", "class/user"] = "class"
    size: ImageSize = 32
    colour: bool = True
    mean: float = PIXEL_MEAN
    std: Positive = PIXEL_STD

    def pixel_scale(self) -> tuple[float, float] | None:
        return pixel_scale(self.own_schema(), self.mean, self.std)

    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        files = image_files(path)
        require(bool(files), f"{path} holds no images: give a folder of {', '.join(_SUFFIXES)} files.")
        folders = self._folders(path, files) if labelled else {}
        shape = (3 if self.colour else 1, self.size, self.size) if schema is None else schema.input_shape
        x = empty_images(len(files), shape)
        for row, file in enumerate(files):
            x[row] = _read(file, shape)
        skipped = len(files_under(path)) - len(files)
        notes = (f"Skipped {skipped:,} file(s) in {path} that are not images.",) if skipped else ()
        return Records(x, folders.get("class"), folders.get("user"), notes)

    def _folders(self, root: Path, files: list[Path]) -> dict[str, np.ndarray]:
        levels = self.layout.split("/")
        parents = [file.relative_to(root).parts[:-1] for file in files]
        for file, parent in zip(files, parents, strict=True):
            require(
                len(parent) == len(levels),
                f"{file} is not at {root / self.layout.upper() / 'IMAGE'}: move it, "
                "or set data.layout to class, user/class or class/user.",
            )
        return {level: objects([parent[depth] for parent in parents]) for depth, level in enumerate(levels)}


def pixel_scale(schema: Schema | None, mean: float, std: float) -> tuple[float, float] | None:
    """For pixels from 0 to 1. A schema overrides `mean` and `std`, which are for bytes."""
    if schema is None:
        return mean / 255, std / 255
    return (schema.mean[0] / 255, schema.std[0] / 255) if len(schema.mean) == 1 else None


def image_files(path: Path) -> list[Path]:
    return [file for file in files_under(path) if file.suffix.lower() in _SUFFIXES]


def empty_images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    require(
        len(shape) == 3 and shape[0] in (1, 3),
        f"schema.input_shape={list(shape)} is not an image's: give [1 or 3, height, width].",
    )
    check_size(4 * count * shape[0] * shape[1] * shape[2])
    return np.empty((count, *shape), np.uint8)


def pixels(image: "Image", shape: tuple[int, ...]) -> np.ndarray:
    """uint8 [channels, height, width]: upright, on white where transparent, scaled and cropped centrally."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        upright = Image.fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    fitted = ImageOps.fit(upright.convert("RGB" if channels == 3 else "L"), (width, height))
    return np.asarray(fitted).reshape(height, width, channels).transpose(2, 0, 1)


def _read(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    pillow = optional_library("PIL.Image", "data")
    try:
        with pillow.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it is past the limit of {MOST_PIXELS:,} pixels")
            image.draft(None, (2 * max(shape), 2 * max(shape)))  # a JPEG decodes far faster at a smaller size
            return pixels(image, shape)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image ({error}): replace or remove it.") from None
