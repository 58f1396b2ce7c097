"""`cutlayer cuts`."""

from typing import Annotated

import typer

import cutlayer
from cutlayer.cli.options import File, Set, overrides_of
from cutlayer.cli.output import guarded, show_summary, show_table


def _speed(unit: str, meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=unit, help=meaning)
    return option


def cuts(
    file: File,
    changes: Set = None,
    bandwidth: Annotated[float | None, _speed("MBIT/S", "Of each client's link, each way.")] = None,
    latency: Annotated[float | None, _speed("MS", "To the server and back.")] = None,
    client_speed: Annotated[float | None, _speed("GFLOP/S", "Of each client.")] = None,
    server_speed: Annotated[float | None, _speed("GFLOP/S", "Of the one server.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the costs as JSON.")] = False,
) -> None:
    """List the cut points and what each costs."""
    given = {"bandwidth": bandwidth, "latency": latency}
    given |= {"client_speed": client_speed, "server_speed": server_speed}
    speeds = {name: value for name, value in given.items() if value is not None}
    with guarded():
        found = cutlayer.cuts(file, overrides=overrides_of(changes), **speeds)  # type: ignore[arg-type]
    for note in found.notes:
        typer.echo(note, err=True)
    if json:
        show_summary(found.summary)
    else:
        typer.echo(found.title)
        show_table(found.table())
