"""`cutlayer cuts`."""

from typing import Annotated

import typer

import cutlayer
from cutlayer.cli.options import Bandwidth, File, Latency, Set, Speed, overrides_of, speeds_of
from cutlayer.cli.output import guarded, show_summary, show_table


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
    speeds = speeds_of(bandwidth, latency, client_speed, server_speed)
    with guarded():
        found = cutlayer.cuts(file, overrides=overrides_of(changes), **speeds)
    for note in found.notes:
        typer.echo(note, err=True)
    if json:
        show_summary(found.summary)
    else:
        typer.echo(found.title)
        show_table(found.table())
