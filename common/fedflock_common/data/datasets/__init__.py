"""The built-in datasets. Importing this package imports neither torch nor scikit-learn."""

from fedflock_common.data.datasets.catalog import DATASETS
from fedflock_common.data.datasets.loading import data_folder, fetch, load
from fedflock_common.data.datasets.samples import Dataset, Samples, Scaling

__all__ = ["DATASETS", "Dataset", "Samples", "Scaling", "data_folder", "fetch", "load"]
