"""`cutlayer predict`."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import cutlayer
from cutlayer.cli.options import Set, overrides_of
from cutlayer.cli.output import guarded


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    data: Annotated[
        Path,
        typer.Argument(metavar="DATA", help="A table, texts, an .npz file, images, or a glob."),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new CSV file. Default: standard output.")
    ] = None,
    changes: Set = None,
) -> None:
    """Apply a trained model to new rows."""
    with guarded():
        predictions = cutlayer.predict(run, data, overrides=overrides_of(changes), out=out)
    for note in predictions.notes:
        typer.echo(note, err=True)
    if out is not None:
        typer.echo(f"Wrote {len(predictions.predicted):,} predictions to {out}", err=True)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes as in a file, in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="")
    sys.stdout.writelines(predictions.csv())
