"""From sources to a model's inputs, by way of the wire, as a fleet does it."""

from dataclasses import dataclass

import numpy as np

from fedflock_common.data.own_data import Layout, OwnData, negotiate_layout, open_source, wire


@dataclass
class Read:
    layout: Layout
    raw: np.ndarray
    scaled: np.ndarray
    labels: np.ndarray

    @property
    def names(self):
        return [self.layout.classes[label] for label in self.labels]


def opened(path, regression=False, **rules):
    spec = wire.read_rules(wire.write_rules(OwnData(**rules)))
    return open_source(path.name, path.parent, spec, regression)


def agreed(sources, regression=False, server=None, **rules):
    descriptions = {
        f"device-{number}": wire.read_description(wire.write_description(source.describe()))
        for number, source in enumerate(sources)
    }
    layout = negotiate_layout(
        OwnData(**rules), regression, descriptions, server and server.describe()
    )
    return wire.read_layout(wire.write_layout(layout))


def read(path, regression=False, **rules):
    source = opened(path, regression, **rules)
    return read_with(source, agreed([source], regression, **rules))


def read_with(source, layout):
    samples = source.samples(layout)
    assert samples.shape == layout.shape
    scaled, labels = samples.batch(np.arange(len(samples)))
    raw = samples.inputs if isinstance(samples.inputs, np.ndarray) else samples.inputs.read()
    return Read(layout, raw, scaled, labels)


def written(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
