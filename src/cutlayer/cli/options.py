"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

File = Annotated[Path, typer.Argument(metavar="FILE", help="The experiment, in TOML.")]
Twins = Annotated[int, typer.Option(metavar="N", help="Runs with one training row replaced.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where to write. Default: a new folder under runs/."),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.lr=0.1."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Json = Annotated[bool, typer.Option("--json", help="Print summary.json and nothing else.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Do not draw the report.")]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Processes for a sweep. Default: one for each core.")
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help='Spread the work over this Ray cluster, or a "local" one.'
    ),
]
Bandwidth = Annotated[float | None, typer.Option(metavar="MBIT/S", help="Of each client's link.")]
Latency = Annotated[float | None, typer.Option(metavar="MS", help="To the server and back.")]
Speed = Annotated[float | None, typer.Option(metavar="GFLOP/S", help="What it sustains.")]


def speeds_of(*values: float | None) -> dict[str, Any]:
    """Those that were given."""
    names = "bandwidth", "latency", "client_speed", "server_speed"
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    from cutlayer.experiment import parse_assignment

    return dict(map(parse_assignment, assignments or ()))
