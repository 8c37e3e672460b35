import sys

import numpy as np
import pytest
from PIL import Image

from fedpriv.core.errors import InputError
from fedpriv.data.sources import images
from tests.data.helpers import load, of_client, said, sizes, source, write


def draw(path, colour="red", mode="RGB", size=(12, 9)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_folders_by_class_with_a_test_folder(tmp_path):
    for name in ("train/a/1.png", "train/a/2.JPG", "train/A/1.bmp", "test/A/1.png"):
        draw(tmp_path / name)
    write(tmp_path / "train/a/notes.txt", "skipped")
    write(tmp_path / "train/a/._1.png", "hidden")
    data = load("images", 2, path=tmp_path, size=4)
    assert (data.task.input_shape, data.task.class_names) == ((3, 4, 4), ("A", "a"))
    assert (data.clients.examples, data.held_out.y.tolist()) == (3, [0])
    assert data.held_out.x[0, :, 0, 0].tolist() == [2, -2, -2]
    assert said(data.notes, "Skipped 1 file")
    assert said(data.caveats, "(the label set)")


@pytest.mark.parametrize("layout", ["user/class", "class/user"])
def test_folders_by_user(tmp_path, layout):
    for user, label in (("Ann", "cat"), ("ann ", "dog"), ("Bo", "dog")):
        draw(tmp_path / layout.replace("user", user).replace("class", label) / "1.png")
    data = load("images", path=tmp_path, layout=layout, test_fraction=0)
    assert sizes(data) == [2, 1]
    assert of_client(data, 0)[1].tolist() == [0, 1]
    with pytest.raises(InputError, match=r"data\.layout"):
        load("images", path=tmp_path)


def test_new_images_take_the_shape_in_the_schema(tmp_path):
    for name in ("old/cat/1.png", "old/dog/1.png", "new/x.png", "own/dog/1.png"):
        draw(tmp_path / name)
    data = load("images", path=tmp_path / "old", size=5, colour=False, test_fraction=0)
    new = source("images", path=tmp_path / "new").read(data.schema, labelled=False)
    assert np.array_equal(new.x, data.clients.x[:1])
    assert source("images", path=tmp_path / "own").read(data.schema).y.tolist() == [1]


def test_transparent_deep_and_turned_images_look_as_they_do_on_screen(tmp_path):
    assert images.pixels(Image.new("RGBA", (4, 4)), (1, 1, 1)).item() == 255
    assert images.pixels(Image.new("I;16", (4, 4), 0x8000), (1, 1, 1)).item() == 128
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as turned:
        assert images.pixels(turned, (1, 2, 2)).tolist() == [[[255, 255], [0, 0]]]


def test_refusals(tmp_path, monkeypatch):
    def refused(message, **keys):
        with pytest.raises(InputError, match=message):
            load("images", path=tmp_path, **keys)

    refused("holds no images")
    draw(tmp_path / "cat/1.png")
    write(tmp_path / "dog/broken.png", (tmp_path / "cat/1.png").read_bytes()[:50])
    refused("broken.png cannot be read")
    monkeypatch.setattr(images, "MOST_PIXELS", 100)
    refused("limit of 100 pixels")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    refused(r"fedpriv\[data\]")
    for index in range(400):
        write(tmp_path / f"cat/{index}.jpg", "")
    refused("limit of 4,096 MiB", size=1024)
