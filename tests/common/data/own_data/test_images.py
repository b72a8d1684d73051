import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fedflock_common.data.own_data import image_files, images
from fedflock_common.errors import InputError
from tests.common.data.own_data.reading import agreed, opened, read, read_with, written


def picture(width=32, height=32):
    """White, but for a dark grey quarter at the top left."""
    pixels = np.full((height, width, 3), 255, np.uint8)
    pixels[: height // 2, : width // 2] = 64
    return Image.fromarray(pixels)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture()).save(path, **options)
    return path


def transparent():
    pixels = np.array(picture().convert("RGBA"))
    pixels[pixels[..., 0] == 255] = 0
    return Image.fromarray(pixels)


def test_images_read_the_same_however_they_were_saved(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    folder = tmp_path / "cat"
    save(folder / "clean.png")
    save(folder / "CAPITALS.JPG", quality=95)
    save(folder / "grey.png", picture().convert("L"))
    save(folder / "16 bits.png", Image.fromarray(np.array(picture().convert("L"), "u2") * 257))
    save(folder / "palette.gif")
    save(folder / "print.jpeg", picture().convert("CMYK"), quality=95)
    save(folder / "transparent.png", transparent())
    save(folder / "phone.jpg", picture(640, 480).rotate(90, expand=True), exif=sideways)
    save(folder / "March" / "large.bmp", picture(200, 90))
    save(folder / "misnamed.jpg", format="WEBP", lossless=True)
    save(tmp_path / "dog" / "1.tif")
    for litter in (".DS_Store", "cat/.DS_Store", "cat/._clean.png", "dog/Thumbs.db"):
        written(tmp_path / litter, b"\0\1")
    save(tmp_path / "__MACOSX" / "1.png")
    save(tmp_path / ".ipynb_checkpoints" / "1.png")
    (tmp_path / "empty").mkdir()
    (folder / "loop").symlink_to(folder)

    data = read(tmp_path)

    assert (data.layout.shape, data.names) == ((3, 32, 32), ["cat"] * 10 + ["dog"])
    errors = np.abs(data.raw - np.array(picture()).transpose(2, 0, 1)).mean((1, 2, 3))
    assert errors.max() < 2
    assert data.scaled.mean() == pytest.approx(0, abs=1e-4)
    assert read(tmp_path, image_size=[8, 12], channels=1).raw.shape == (11, 1, 8, 12)


def test_folders_are_classes_by_name_and_match_arrays_of_pixels(tmp_path):
    for name in ("a/Worn bearing", "a/ok", "b/worn_bearing", "b/leak"):
        save(tmp_path / name / "1.png")
    np.savez(tmp_path / "c.npz", images=np.array(picture())[None], labels=["OK"])
    sources = [opened(tmp_path / name) for name in ("a", "b", "c.npz")]
    layout = agreed(sources)
    reads = [read_with(source, layout) for source in sources]
    assert [data.labels.tolist() for data in reads] == [[1, 2], [0, 2], [1]]
    assert np.array_equal(reads[0].scaled[0], reads[2].scaled[0])


def test_a_damaged_image_is_named_and_the_rest_train(tmp_path, caplog):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    cut = save(tmp_path / "a" / "cut.jpg", noise)
    written(cut, cut.read_bytes()[:1500])
    written(tmp_path / "a" / "zero.jpg", b"")
    written(tmp_path / "a" / "phone.HEIC", b"")
    save(tmp_path / "b" / "1.png")
    data = read(tmp_path)
    assert data.names == ["b", "b"]  # the sound image takes the place of the truncated one
    assert np.array_equal(*data.scaled)
    assert "zero.jpg: it is damaged or not an image; it is left out" in caplog.text
    assert "cut.jpg: image file is truncated" in caplog.text
    assert "phone.HEIC" in caplog.text


def test_too_many_pixels_are_not_decoded(tmp_path):
    huge = written(tmp_path / "huge.pgm", b"P5 9000 9000 255 ")
    with pytest.raises(InputError, match=r"huge\.pgm: it has more than 80,000,000 pixels"):
        image_files.read_image(str(huge), (3, 32, 32))


def test_an_epoch_holds_a_batch_in_memory_and_not_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_CACHE_BYTES", 1 << 20)
    for number in range(100):
        save(tmp_path / "ab"[number % 2] / f"{number}.png")
    source = opened(tmp_path, image_size=256)
    layout = agreed([source], image_size=256)
    tracemalloc.start()
    samples = source.take(np.arange(100)).samples(layout).subset(np.arange(100))
    seen = sum(len(samples.batch(pair)[0]) for pair in np.arange(100).reshape(-1, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == 100
    assert peak < 100 * 3 * 256 * 256 / 4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "holds no JPEG"),
        (["1.png"], "needs a folder of readable images for each class"),
        (["train/cat/1.png", "Test/cat/1.png"], "'Test', 'train', which are no classes"),
    ],
)
def test_a_folder_of_another_form_is_explained(tmp_path, files, message):
    for file in files:
        save(tmp_path / file)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)
