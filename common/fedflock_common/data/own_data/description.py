"""The names and statistics of its data that a device sends to the server."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedflock_common.data.own_data import limits
from fedflock_common.data.own_data.limits import Number, Shape
from fedflock_common.data.own_data.names import Name, Names, check_distinct, shape_text

Kind = Literal["table", "array", "images"]
Content = Literal["numbers", "categories", "text", "id or time", "nothing"]

KIND_NAMES: dict[Kind, str] = {
    "table": "a table with named columns",
    "array": "arrays without column names",
    "images": "images",
}


class ValidatedModel(BaseModel):
    """Immutable data that is validated on creation, since it may come from a peer or a file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Moments(ValidatedModel):
    """The number of samples, and the mean and standard deviation of their values."""

    count: int = Field(0, ge=0, le=limits.MAX_SAMPLES)
    mean: Number = 0.0
    deviation: float = Field(0.0, ge=0, le=2 * limits.MAX_MAGNITUDE)
    has_fractions: bool = False

    @classmethod
    def of(cls, values: NDArray[Any], count: int | None = None) -> "Moments":
        """Measure the values that are not NaN."""
        known = values[~np.isnan(values)].astype(np.float64)
        if not known.size:
            return cls()
        return cls(
            count=count or known.size,
            mean=known.mean(),
            deviation=known.std(),
            has_fractions=bool((known != np.rint(known)).any()),
        )


class ColumnSummary(ValidatedModel):
    """The name and type of a table's column, with its statistics or its categories."""

    name: Name
    content: Content
    moments: Moments = Moments()
    categories: Names = Field((), max_length=limits.MAX_CATEGORIES)


class ClassMoments(ValidatedModel):
    """The moments of one class's typical values: see `class_moments`.

    There is an entry for each column or channel and, in regression, a last one for the label.
    """

    name: str = Field("", max_length=limits.MAX_NAME)
    """Empty in regression."""
    counts: tuple[Annotated[int, Field(ge=0, le=limits.MAX_SAMPLES)], ...]
    means: tuple[Number, ...]
    deviations: tuple[Annotated[float, Field(ge=0, le=2 * limits.MAX_MAGNITUDE)], ...]


class Description(ValidatedModel):
    """The size, shape, columns, classes and statistics of one device's data."""

    kind: Kind
    samples: int = Field(ge=0, le=limits.MAX_SAMPLES)
    shape: Shape | None = None
    """The shape of one array or image."""
    channels: tuple[Moments, ...] = Field((), max_length=limits.MAX_COLUMNS)
    """One entry for each position on the first axis of `shape`."""
    columns: tuple[ColumnSummary, ...] = Field((), max_length=limits.MAX_COLUMNS)
    """A table's columns in the file's order, without the label."""
    classes: Names = Field((), max_length=limits.MAX_CLASSES)
    label: Moments = Moments()
    """Used only for regression."""
    by_class: tuple[ClassMoments, ...] = Field((), max_length=limits.MAX_CLASSES)
    """For its largest classes. It is empty for images, and from a device of release 0.1.0."""
    width: int = Field(0, ge=0, le=limits.MAX_COLUMNS)
    """Under `header: false`, the number of columns in the file."""
    full_depth: bool = False
    """Whether it has images of over 8 bits, which were measured at their full depth."""

    @model_validator(mode="after")
    def _check(self) -> "Description":
        check_distinct(tuple(column.name for column in self.columns))
        if self.kind == "table":
            if self.shape or self.channels:
                raise ValueError("a table has columns, not a shape")
        elif not self.shape or len(self.channels) != self.shape[0] or self.columns:
            raise ValueError("arrays and images have a shape, and moments for each channel")
        check_shape(self.kind, self.shape or ())
        if sum(len(column.categories) for column in self.columns) > limits.MAX_COLUMNS:
            raise ValueError(f"the columns hold over {limits.MAX_COLUMNS:,} categories in all")
        width = len(self.columns) + len(self.channels) + bool(self.label.count)
        for each in self.by_class:
            if not len(each.counts) == len(each.means) == len(each.deviations) == width:
                raise ValueError("a class has moments for each column or channel")
        if len(self.by_class) * width > limits.MAX_CLASS_MOMENTS:
            raise ValueError(f"the classes have over {limits.MAX_CLASS_MOMENTS:,} moments in all")
        return self


def kind_text(kind: Kind, shape: Sequence[int] | None) -> str:
    return KIND_NAMES[kind] + (f" of size {shape_text(shape)}" if shape else "")


def check_shape(kind: Kind, shape: Sequence[int]) -> None:
    if kind == "images" and not limits.is_image_shape(shape):
        raise ValueError("an image has 1 or 3 channels, a height and a width")
