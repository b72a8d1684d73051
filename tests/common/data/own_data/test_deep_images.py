"""Images of 16 bits and of floats."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fedflock.trained.inputs import read_input
from fedflock_common.data.own_data import Layout, OwnData, negotiate_layout
from tests.common.data.own_data.reading import opened, read, read_with

PATTERN = np.arange(64).reshape(8, 8)
GREY = (30_000 + PATTERN).astype(np.uint16)
RGB = np.stack([GREY] * 3, 2)
RULES = {"image_size": 8, "channels": 1}
UPSIDE_DOWN = [(274, "H", 1, 3)]
SAVED = {
    "a.png": lambda path: Image.fromarray(GREY).save(path),
    "a.pgm": lambda path: Image.fromarray(GREY).save(path),
    "big endian.tif": lambda path: tifffile.imwrite(path, GREY, byteorder=">"),
    "turned.tif": lambda path: tifffile.imwrite(path, GREY[::-1, ::-1], extratags=UPSIDE_DOWN),
    "int32.tif": lambda path: tifffile.imwrite(path, GREY.astype(np.int32)),
    "float32.tif": lambda path: tifffile.imwrite(path, (GREY / 65535).astype(np.float32)),
    "float64.tif": lambda path: tifffile.imwrite(path, GREY / 65535),
    "rgb.png": lambda path: path.write_bytes(imagecodecs.png_encode(RGB)),
    "rgb.tif": lambda path: tifffile.imwrite(path, RGB, compression="lzw"),
    "turned rgb.tif": lambda path: tifffile.imwrite(path, RGB[::-1, ::-1], extratags=UPSIDE_DOWN),
    "float planes.tif": lambda path: tifffile.imwrite(
        path, (RGB.transpose(2, 0, 1) / 65535).astype("f4"), photometric="rgb", planarconfig=2
    ),
}


def folder(path, name):
    for label in "ab":
        (path / label).mkdir(parents=True)
        SAVED[name](path / label / name)
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_narrow_range_of_values_keeps_its_detail(tmp_path, name):
    data = read(folder(tmp_path, name), **RULES)
    assert data.raw[0, 0] == pytest.approx(GREY / 257, abs=1e-4)
    assert data.scaled[0, 0] == pytest.approx((PATTERN - PATTERN.mean()) / PATTERN.std(), abs=0.01)
    assert np.array_equal(read_input(tmp_path, data.layout).inputs.read(), data.raw)
    assert read_input(GREY, data.layout).inputs == pytest.approx(data.raw[:1], abs=1e-4)


def test_a_pixel_without_a_value_does_not_blank_its_neighbours(tmp_path):
    pixels = np.full((8, 8), 0.5, np.float32)
    pixels[0, 0], pixels[4, 4] = np.nan, -3.4e38
    tifffile.imwrite(folder(tmp_path, "a.png") / "a" / "0.tif", pixels)
    assert read(tmp_path, image_size=2).raw[0] == pytest.approx(np.full((3, 2, 2), 127.5))


def test_an_earlier_layout_reads_the_high_byte_as_it_did(tmp_path):
    source = opened(folder(tmp_path, "a.png"), **RULES)
    layout = negotiate_layout(OwnData(**RULES), False, {"a": source.describe()}, None)
    assert layout.model_format == "2"
    earlier = Layout(**{k: v for k, v in layout.model_dump().items() if k != "full_depth"})
    assert earlier.model_format == "1" and "full_depth" not in earlier.model_dump_json()
    assert np.array_equal(read_with(source, earlier).raw[0, 0], GREY >> 8)
    assert np.array_equal(read_input(tmp_path, earlier).inputs.read()[0, 0], GREY >> 8)
    assert not read(tmp_path, **RULES, full_depth=False).layout.full_depth
