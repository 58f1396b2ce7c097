"""`cutlayer cuts`."""

from typing import Annotated, Any

import typer

import cutlayer
from cutlayer.cli.options import File, Set, overrides_of
from cutlayer.cli.output import guarded, show_summary, show_table

Bandwidth = Annotated[float | None, typer.Option(metavar="MBIT/S", help="Of each client's link.")]
Latency = Annotated[float | None, typer.Option(metavar="MS", help="To the server and back.")]
Speed = Annotated[float | None, typer.Option(metavar="GFLOP/S", help="What it sustains.")]


def cuts(
    file: File,
    changes: Set = None,
    bandwidth: Bandwidth = None,
    latency: Latency = None,
    client_speed: Speed = None,
    server_speed: Speed = None,
    json: Annotated[bool, typer.Option("--json", help="Print the costs as JSON.")] = False,
) -> None:
    """List the cut points and what each costs."""
    given = {"bandwidth": bandwidth, "latency": latency}
    given |= {"client_speed": client_speed, "server_speed": server_speed}
    speeds: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    with guarded():
        found = cutlayer.cuts(file, overrides=overrides_of(changes), **speeds)
    for note in found.notes:
        typer.echo(note, err=True)
    if json:
        show_summary(found.summary)
    else:
        typer.echo(found.title)
        show_table(found.table())
