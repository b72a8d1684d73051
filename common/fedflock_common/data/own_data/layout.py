"""What the fleet agreed on. It turns raw input into a model's input, and is stored with it."""

from math import prod
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from fedflock_common.data.datasets.samples import Scaling
from fedflock_common.data.own_data import limits
from fedflock_common.data.own_data.description import Claim, Kind, is_image_shape
from fedflock_common.data.own_data.limits import Number, Shape
from fedflock_common.data.own_data.names import Name, Names, check_distinct
from fedflock_common.data.own_data.spec import Encoding

MIN_DEVIATION = 1e-30
_Deviation = Annotated[float, Field(ge=MIN_DEVIATION, le=4 * limits.MAX_MAGNITUDE)]


class Feature(Claim):
    """A column that a model reads: one input if it holds numbers, else one for each category."""

    name: Name
    categories: Names = Field((), max_length=limits.MAX_CATEGORIES)

    @property
    def inputs(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


class Layout(Claim):
    kind: Kind
    shape: Shape
    """One sample as the model sees it, channels first."""
    classes: Names = Field((), max_length=limits.MAX_CLASSES)
    """In the order of the model's outputs. Empty for regression."""
    columns: tuple[Feature, ...] = Field((), max_length=limits.MAX_COLUMNS)
    """Of a table, in the order of the model's inputs."""
    mean: tuple[Number, ...]
    deviation: tuple[_Deviation, ...]
    """The model sees (input - mean) / deviation, with a pair for each entry of the first axis."""
    label: Name | None = None
    label_mean: Number = 0.0
    label_deviation: _Deviation = 1.0
    """A regression's prediction is output * label_deviation + label_mean."""
    encoding: Encoding = "cp1252"

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def inputs(self) -> list[str]:
        """The names of a table's inputs, such as `temperature` and `mode=auto`."""
        return [name for column in self.columns for name in column.inputs]

    @property
    def scaling(self) -> Scaling:
        shape = (-1, *(1 for _ in self.shape[1:]))
        return Scaling(
            np.array(self.mean, np.float32).reshape(shape),
            np.array(self.deviation, np.float32).reshape(shape),
        )

    @model_validator(mode="after")
    def _check(self) -> "Layout":
        check_distinct(tuple(column.name for column in self.columns))
        if not len(self.mean) == len(self.deviation) == self.shape[0]:
            raise ValueError("each channel needs one mean and one deviation")
        if len(self.inputs) != (prod(self.shape) if self.kind == "table" else 0):
            raise ValueError("the columns do not fill the shape")
        if self.kind == "images" and not is_image_shape(self.shape):
            raise ValueError("an image has 1 or 3 channels, a height and a width")
        return self
