"""The built-in datasets. Importing this package imports neither torch nor scikit-learn."""

from fedflock.common.datasets.catalog import DATASETS, DatasetInfo
from fedflock.common.datasets.loading import data_folder, default_folder, fetch, load
from fedflock.common.datasets.samples import Dataset, Samples, Scaling

__all__ = [
    "DATASETS",
    "Dataset",
    "DatasetInfo",
    "Samples",
    "Scaling",
    "data_folder",
    "default_folder",
    "fetch",
    "load",
]
