"""Results on standard output, and errors as one message with an exit status."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

import typer

from cutlayer.errors import CutlayerError, InputError

if TYPE_CHECKING:
    from cutlayer.api import Result

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


@contextmanager
def guarded() -> Iterator[None]:
    # A scheduler's request to stop is taken like Ctrl-C, so that the last round is saved.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # a user's model may print
            yield
    except CutlayerError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(_BAD_INPUT if isinstance(error, InputError) else _FAILED) from error
    except KeyboardInterrupt as interrupt:
        typer.echo(" ".join(["Stopped.", *getattr(interrupt, "__notes__", ())]), err=True)
        raise typer.Exit(_INTERRUPTED) from interrupt
    finally:
        signal.signal(signal.SIGTERM, before)


def show_summary(summary: object) -> None:
    typer.echo(json.dumps(summary, indent=2))


def show_result(result: "Result", as_json: bool) -> None:
    if as_json:
        show_summary(result.summary)
        return
    for title, table in result.tables().items():
        if title != "Results":
            typer.echo(title)
        show_table(table)
    page = result.folder / "report.html"
    typer.echo(f"Report: {page}" if page.exists() else f"Folder: {result.folder}")


def show_table(cells: list[list[str]]) -> None:
    """A last column of remarks goes below the table, where it has room."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    remarks = []
    if cells[0][-1] == "Remarks":
        remarks = [f"{row[0]}: {row[-1]}" for row in cells[1:] if row[-1]]
        cells = [row[:-1] for row in cells]
    (first, *titles), *rows = cells
    columns = Column(first), *(Column(title, justify="right") for title in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    # A narrow terminal may wrap the lines, but must not cut a figure short.
    roomy = console.options.update_width(1000)
    console.width = max(console.width, console.measure(table, options=roomy).maximum)
    console.print(table)
    for remark in remarks:
        typer.echo(remark)
