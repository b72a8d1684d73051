"""The built-in datasets: their shapes, their files, and where their publishers keep them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Layout = Literal["idx", "medmnist", "har", "cifar", "tiny-imagenet", "scikit-learn"]


@dataclass(frozen=True)
class Download:
    url: str
    path: str
    """Where it is saved, within the data folder."""
    md5: str | None = None
    unpacks_to: str | None = None
    """For an archive, the one folder in it that is kept."""


@dataclass(frozen=True)
class DatasetInfo:
    shape: tuple[int, ...]
    """One sample as the model sees it, channels first."""
    classes: int
    layout: Layout
    files: tuple[str, ...]
    """What the layout's reader opens, in the order it expects."""
    downloads: tuple[Download, ...] = ()
    has_subjects: bool = False


def _idx(folder: str, site: str, *md5s: str) -> DatasetInfo:
    names = [
        f"{part}-{content}-ubyte.gz"
        for part in ("train", "t10k")
        for content in ("images-idx3", "labels-idx1")
    ]
    downloads = tuple(
        Download(f"{site}/{name}", f"{folder}/raw/{name}", md5)
        for name, md5 in zip(names, md5s, strict=True)
    )
    return DatasetInfo((1, 28, 28), 10, "idx", tuple(d.path for d in downloads), downloads)


def _medmnist(name: str, channels: int, classes: int, md5: str) -> DatasetInfo:
    file = f"{name}mnist.npz"
    download = Download(f"https://zenodo.org/records/10519652/files/{file}?download=1", file, md5)
    return DatasetInfo((channels, 28, 28), classes, "medmnist", (file,), (download,))


def _cifar(classes: int, folder: str, names: list[str], md5: str) -> DatasetInfo:
    archive = f"cifar-{classes}-python.tar.gz"
    download = Download(f"https://www.cs.toronto.edu/~kriz/{archive}", archive, md5, folder)
    files = tuple(f"{folder}/{name}" for name in names)
    return DatasetInfo((3, 32, 32), classes, "cifar", files, (download,))


def _har() -> DatasetInfo:
    folder = "UCI HAR Dataset"
    signals = [
        f"Inertial Signals/{sensor}_{axis}"
        for sensor in ("body_acc", "body_gyro", "total_acc")
        for axis in "xyz"
    ]
    files = tuple(
        f"{folder}/{part}/{name}_{part}.txt"
        for part in ("train", "test")
        for name in ("y", "subject", *signals)
    )
    archive = "human+activity+recognition+using+smartphones.zip"
    url = f"https://archive.ics.uci.edu/static/public/240/{archive}"
    download = Download(url, archive, unpacks_to=folder)
    return DatasetInfo((9, 128), 6, "har", files, (download,), has_subjects=True)


def _tiny_imagenet() -> DatasetInfo:
    folder = "tiny-imagenet-200"
    files = (f"{folder}/wnids.txt", f"{folder}/train", f"{folder}/val/val_annotations.txt")
    url = f"https://cs231n.stanford.edu/{folder}.zip"
    download = Download(url, f"{folder}.zip", unpacks_to=folder)
    return DatasetInfo((3, 64, 64), 200, "tiny-imagenet", files, (download,))


# Addresses and checksums are those that torchvision 0.29 and medmnist 3.0 list.
DATASETS: Mapping[str, DatasetInfo] = {
    "mnist": _idx(
        "MNIST",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion": _idx(
        "FashionMNIST",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "har": _har(),
    "pneumonia": _medmnist("pneumonia", 1, 2, "28209eda62fecd6e6a2d98b1501bb15f"),
    "path": _medmnist("path", 3, 9, "a8b06965200029087d5bd730944a56c1"),
    "derma": _medmnist("derma", 3, 7, "0744692d530f8e62ec473284d019b0c7"),
    "oct": _medmnist("oct", 1, 4, "c68d92d5b585d8d81f7112f81e2d0842"),
    "retina": _medmnist("retina", 3, 5, "bd4c0672f1bba3e3a89f0e4e876791e4"),
    "breast": _medmnist("breast", 1, 2, "750601b1f35ba3300ea97c75c52ff8f6"),
    "blood": _medmnist("blood", 3, 8, "7053d0359d879ad8a5505303e11de1dc"),
    "tissue": _medmnist("tissue", 1, 8, "ebe78ee8b05294063de985d821c1c34b"),
    "organa": _medmnist("organa", 1, 11, "68e3f8846a6bd62f0c9bf841c0d9eacc"),
    "organc": _medmnist("organc", 1, 11, "b9ceb9546e10131b32923c5bbeaea2b1"),
    "organs": _medmnist("organs", 1, 11, "9ab87b696fb54e2a387ebe992d6ed5f1"),
    "cifar10": _cifar(
        10,
        "cifar-10-batches-py",
        [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
        "c58f30108f718f92721af3b95e74349a",
    ),
    "cifar100": _cifar(
        100, "cifar-100-python", ["train", "test"], "eb9058c3a382ffc7106e4002c42a8d85"
    ),
    "tiny-imagenet": _tiny_imagenet(),
    "digits": DatasetInfo((1, 8, 8), 10, "scikit-learn", ("digits.csv.gz",)),
    "wine": DatasetInfo((13,), 3, "scikit-learn", ("wine_data.csv",)),
    "breast-cancer": DatasetInfo((30,), 2, "scikit-learn", ("breast_cancer.csv",)),
    "iris": DatasetInfo((4,), 3, "scikit-learn", ("iris.csv",)),
}
