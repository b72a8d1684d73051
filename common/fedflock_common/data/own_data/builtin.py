"""Layouts of the built-in datasets, so that their models predict and export like any other."""

from fedflock_common.data.datasets import DATASETS, Dataset
from fedflock_common.data.own_data.layout import Feature, Layout

# scikit-learn has these names only in its code, which takes 2 s to import.
_MEASURES = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"),
    *("concave points", "symmetry", "fractal dimension"),
)
_COLUMNS = {
    "iris": ["sepal length (cm)", "sepal width (cm)", "petal length (cm)", "petal width (cm)"],
    "wine": [
        *("alcohol", "malic_acid", "ash", "alcalinity_of_ash", "magnesium", "total_phenols"),
        *("flavanoids", "nonflavanoid_phenols", "proanthocyanins", "color_intensity", "hue"),
        *("od280/od315_of_diluted_wines", "proline"),
    ],
    "breast-cancer": [f.format(m) for f in ("mean {}", "{} error", "worst {}") for m in _MEASURES],
}


def builtin_layout(name: str, dataset: Dataset) -> Layout:
    info, scaling = DATASETS[name], dataset.train.scaling
    # The pixels of `digits` count from 0 to 16, so an image file would be misread.
    is_images = len(info.shape) == 3 and name != "digits"
    return Layout(
        kind="table" if name in _COLUMNS else "images" if is_images else "array",
        shape=info.shape,
        classes=dataset.classes or tuple(map(str, range(info.classes))),
        columns=tuple(Feature(name=column) for column in _COLUMNS.get(name, ())),
        mean=tuple(scaling.mean.ravel().tolist()),
        deviation=tuple(scaling.deviation.ravel().tolist()),
    )
