"""`fedflock predict` prints a trained model's predictions for rows, arrays or images as CSV."""

import re
import sys
from contextlib import redirect_stdout
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from fedflock.cli.options import Device
from fedflock_common.io.spreadsheet import Cell, to_csv
from fedflock_common.io.text import printable

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Task = Annotated[str, typer.Argument(metavar="TASK", help="A finished task of that run.")]
Model = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:FUNCTION", help="Your own model, if its file has moved."),
]
Best = Annotated[
    bool, typer.Option("--best", help="Use the model of the best round, not that of the last.")
]


def predict(
    run: RunFolder,
    task: Task,
    input: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A table, .npz, .npy, image or folder of images."),
    ],
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a probability column for every class.")
    ] = False,
    model: Model = None,
    best: Best = False,
    device: Device = None,
) -> None:
    """Predict with a trained model, and print CSV."""
    from fedflock.trained.inputs import read_input
    from fedflock.trained.model import load_model, predict_each

    out = sys.stdout
    with redirect_stdout(sys.stderr):  # keeps warnings and a model's prints out of the CSV
        trained = load_model(run, task, model, best=best)
        samples = read_input(input, trained.layout)
        shown = trained.classes if probabilities else ()
        header = [samples.unit, "prediction", *(["probability"] if trained.classes else [])]
        lines: list[list[Cell]] = [[*header, *(f"p({name})" for name in shown)]]
        for each in predict_each(trained, samples):
            item = printable(each.item, 4096) if isinstance(each.item, str) else each.item
            if isinstance(each.value, str):
                scores = [each.probabilities[name] for name in (each.value, *shown)]
                is_negative = re.fullmatch(r"-\d+(\.\d+)?", each.value)  # a number, not a formula
                lines.append([item, Decimal(each.value) if is_negative else each.value, *scores])
            else:
                lines.append([item, Decimal(f"{each.value:.7g}")])
            out.buffer.write(to_csv(lines).encode())  # UTF-8, whatever the locale
            lines.clear()
        out.flush()
