"""Decodes one image file into a model's input.

Pillow decodes most. It has no mode for colour of over 8 bits, nor for 16-bit or 64-bit floats, so
tifffile and imagecodecs decode those.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.readers import import_library
from fedflock_common.data.datasets.samples import Inputs
from fedflock_common.data.own_data.limits import MAX_MAGNITUDE, MAX_PIXELS
from fedflock_common.errors import InputError
from fedflock_common.io.text import printable

# Pillow would run external programs to decode some other formats.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_AT = 24
_BITS_TAG, _ORIENTATION_TAG = 258, 274
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow converts to grey


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the decoders raise nearly anything on a damaged file
        reason = "it is damaged or not an image" if "cannot identify" in str(error) else error
        reason = "it no longer exists" if isinstance(error, FileNotFoundError) else reason
        raise InputError(printable(f"cannot read the image {path}: {reason}")) from error


def _start(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(_PNG_DEPTH_AT + 1)


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Yield Pillow's image, or None for a TIFF that only tifffile reads."""
    pillow = import_library("PIL.Image")
    with _naming(path):
        try:
            image = pillow.open(path, formats=_FORMATS)
        except pillow.UnidentifiedImageError:
            if not _start(path).startswith(_TIFF_STARTS):
                raise
            with _tiff_page(path):
                yield None
            return
        with image:
            _check_size(image.width * image.height)
            yield image


@contextmanager
def _tiff_page(path: str) -> Iterator[Any]:
    with import_library("tifffile").TiffFile(path) as file:
        if not len(file.pages):
            raise ValueError("it is damaged or not an image")
        page = file.pages.first
        if page.axes not in ("YX", "YXS", "SYX") or page.samplesperpixel > 4:
            raise ValueError("it is neither grey nor RGB; save such bands in an .npz")
        _check_size(prod(page.shape) // page.samplesperpixel)
        yield page


def _is_deep(path: str, image: Any) -> bool:
    if image is None or image.mode.startswith(("I", "F")):
        return True
    if image.format == "PNG":
        return _start(path)[_PNG_DEPTH_AT] == 16
    is_rgb_tiff = image.format == "TIFF" and image.mode in ("RGB", "RGBA")
    return is_rgb_tiff and max(image.tag_v2.get(_BITS_TAG, (8,))) > 8


def is_deep(path: str) -> bool:
    """Whether an image has over 8 bits a value. Raises InputError if its header is damaged."""
    with _opened(path) as image:
        return _is_deep(path, image)


def read_image(path: str, shape: tuple[int, ...], full_depth: bool = False) -> Inputs:
    """Decode an image, turn it upright, make transparent areas white and resize it to `shape`.

    White is 255. With `full_depth`, an image of over 8 bits is float32, and keeps its fractions.
    """
    channels, height, width = shape
    with _opened(path) as image:
        from PIL import Image, ImageOps

        if image is None or (full_depth and _is_deep(path, image)):
            return _read_deep(path, image, shape)
        # A JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (4 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def _read_deep(path: str, image: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    from PIL import Image, ImageOps

    values, orientation = _decode(path, image)
    white = 1 if values.dtype.kind == "f" else 255 if values.itemsize == 1 else 65535
    with np.errstate(over="ignore"):
        pixels = np.atleast_3d(values.astype(np.float32) / np.float32(white / 255))
    pixels[np.abs(pixels) > MAX_MAGNITUDE] = np.nan  # such as the "no data" of a raster
    if pixels.shape[2] in (2, 4):
        opacity = pixels[..., -1:] / 255
        pixels = pixels[..., :-1] * opacity + 255 * (1 - opacity)
    if pixels.shape[2] > shape[0]:
        pixels = (pixels @ _LUMA)[..., None]

    def resized(plane: NDArray[np.float32]) -> NDArray[np.float32]:
        picture = Image.fromarray(np.ascontiguousarray(plane))
        picture.getexif()[_ORIENTATION_TAG] = orientation
        ImageOps.exif_transpose(picture, in_place=True)
        return np.asarray(picture.resize((shape[2], shape[1]), Image.Resampling.BILINEAR))

    planes = []
    for plane in pixels.transpose(2, 0, 1):
        if (is_known := ~np.isnan(plane)).all():
            planes.append(resized(plane))
        else:  # average the known pixels, or one NaN would spread to all its neighbours
            with np.errstate(invalid="ignore"):
                planes.append(resized(np.nan_to_num(plane)) / resized(is_known.astype(np.float32)))
    return np.broadcast_to(np.stack(planes), shape)


def _decode(path: str, image: Any) -> tuple[NDArray[Any], int]:
    """Return the values, with any channels last, and the EXIF orientation left to apply."""
    if image is not None and image.mode.startswith(("I", "F")):
        import_library("PIL.ImageOps").exif_transpose(image, in_place=True)
        return np.asarray(image), 1
    if image is not None and image.format == "PNG":
        values = import_library("imagecodecs").png_decode(Path(path).read_bytes())
        return values, image.getexif().get(_ORIENTATION_TAG, 1)
    with _tiff_page(path) as page:
        values = page.asarray(maxworkers=1)
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1))
        return np.moveaxis(values, 0, 2) if page.axes == "SYX" else values, orientation
