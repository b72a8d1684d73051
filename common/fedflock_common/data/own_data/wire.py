"""Descriptions, layouts and reading rules, to and from their protobuf messages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from google.protobuf.message import Message
from pydantic import ValidationError

from fedflock_common.data.own_data.description import (
    ColumnSummary,
    Content,
    Description,
    Kind,
    Moments,
)
from fedflock_common.data.own_data.layout import Feature, Layout
from fedflock_common.data.own_data.limits import MAX_COLUMNS
from fedflock_common.data.own_data.source import first_fault
from fedflock_common.data.own_data.spec import OwnData
from fedflock_common.errors import PeerError
from fedflock_common.io.text import printable
from fedflock_common.wire.v1 import data_pb2 as pb

_Name = TypeVar("_Name")

_MAX_BYTES = 2 << 20
_KINDS: dict[Kind, pb.DataKind] = {
    "table": pb.DATA_KIND_TABLE,
    "array": pb.DATA_KIND_ARRAY,
    "images": pb.DATA_KIND_IMAGES,
}
_CONTENTS: dict[Content, pb.Content] = {
    "numbers": pb.CONTENT_NUMBERS,
    "categories": pb.CONTENT_CATEGORIES,
    "text": pb.CONTENT_TEXT,
    "id or time": pb.CONTENT_ID_OR_TIME,
    "nothing": pb.CONTENT_NOTHING,
}


@contextmanager
def _distrusting(what: str, message: Message) -> Iterator[None]:
    if message.ByteSize() > _MAX_BYTES:
        raise PeerError(f"{what} is larger than {_MAX_BYTES >> 20} MiB")
    try:
        yield
    except ValidationError as error:
        raise PeerError(printable(f"{what} cannot be used: {first_fault(error)}")) from None


def _named(names: Mapping[_Name, int], number: int) -> _Name:
    for name, known in names.items():
        if known == number:
            return name
    raise PeerError("this kind of data is unknown here; use the same fedflock on both ends")


def _write_moments(moments: Moments) -> pb.Moments:
    return pb.Moments(**moments.model_dump())


def _read_moments(message: pb.Moments) -> Moments:
    return Moments(count=message.count, mean=message.mean, deviation=message.deviation)


def write_description(description: Description) -> pb.Description:
    return pb.Description(
        kind=_KINDS[description.kind],
        samples=description.samples,
        shape=description.shape,
        channels=map(_write_moments, description.channels),
        columns=(
            pb.ColumnSummary(
                name=column.name,
                content=_CONTENTS[column.content],
                moments=_write_moments(column.moments),
                categories=column.categories,
            )
            for column in description.columns
        ),
        classes=description.classes,
        label=_write_moments(description.label),
    )


def read_description(message: pb.Description) -> Description:
    with _distrusting("the description of the data", message):
        if max(len(message.channels), len(message.columns)) > MAX_COLUMNS:
            raise PeerError(f"the description of the data has over {MAX_COLUMNS:,} columns")
        return Description(
            kind=_named(_KINDS, message.kind),
            samples=message.samples,
            shape=tuple(message.shape) or None,
            channels=tuple(map(_read_moments, message.channels)),
            columns=tuple(
                ColumnSummary(
                    name=column.name,
                    content=_named(_CONTENTS, column.content),
                    moments=_read_moments(column.moments),
                    categories=tuple(column.categories),
                )
                for column in message.columns
            ),
            classes=tuple(message.classes),
            label=_read_moments(message.label),
        )


def write_layout(layout: Layout) -> pb.Layout:
    return pb.Layout(
        kind=_KINDS[layout.kind],
        columns=(pb.Feature(**column.model_dump()) for column in layout.columns),
        **layout.model_dump(exclude={"kind", "columns"}),
    )


def read_layout(message: pb.Layout) -> Layout:
    with _distrusting("the layout of the data", message):
        return Layout(
            kind=_named(_KINDS, message.kind),
            shape=tuple(message.shape),
            classes=tuple(message.classes),
            columns=tuple(
                Feature(name=column.name, categories=tuple(column.categories))
                for column in message.columns
            ),
            mean=tuple(message.mean),
            deviation=tuple(message.deviation),
            label=message.label or None,
            label_mean=message.label_mean,
            label_deviation=message.label_deviation,
            encoding=message.encoding,
        )


def write_rules(spec: OwnData) -> pb.DataRules:
    """Without the paths: a device opens only what its owner named."""
    return pb.DataRules(**spec.model_dump(exclude={"path", "validation", "test"}))


def read_rules(message: pb.DataRules) -> OwnData:
    given = {
        field.name: value if isinstance(value, str | int) else tuple(value)
        for field, value in message.ListFields()
    }
    with _distrusting("the rules for reading the data", message):
        return OwnData.model_validate(given)
