"""`cutlayer keys`, `serve` and `join`."""

from pathlib import Path
from typing import Annotated

import typer

import cutlayer
from cutlayer.cli.options import File, Json, NoReport, Out, Resume, Set, overrides_of
from cutlayer.cli.output import guarded, show_result

Keys = Annotated[Path, typer.Option(metavar="DIR", help="This party's folder from cutlayer keys.")]


def keys(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the credentials are kept.")],
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="What the sites dial. Default: loopback.")
    ] = "",
    sites: Annotated[str, typer.Option(metavar="A,B", help="The sites to add.")] = "",
    revoke: Annotated[str, typer.Option(metavar="A,B", help="The sites to shut out.")] = "",
) -> None:
    """Make credentials for a coordinator and its sites, or change them."""
    with guarded():
        listed = cutlayer.keys(folder, host=host, sites=sites, revoke=revoke)
    typer.echo(f"{folder / 'coordinator'} lists {', '.join(listed) or 'no site'}.")
    typer.echo("Give each party its own folder. The coordinator needs its own after every change.")


def serve(
    file: File,
    keys: Keys,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="0.0.0.0:PORT lets other machines in.")
    ] = "127.0.0.1:7447",
    out: Out = None,
    changes: Set = None,
    resume: Resume = False,
    json: Json = False,
    no_report: NoReport = False,
) -> None:
    """Coordinate real sites."""
    with guarded():
        result = cutlayer.serve(
            file,
            keys=keys,
            listen=listen,
            overrides=overrides_of(changes),
            out=out,
            resume=resume,
            report=not no_report,
        )
    show_result(result, json)


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The coordinator.")],
    keys: Keys,
    data: Annotated[Path, typer.Option(metavar="FILE", help="This site's rows.")],
    model: Annotated[
        str | None, typer.Option(metavar="FILE.py[:build]", help="Your copy of a custom model.")
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to try to reach the coordinator.")
    ] = 3600,
    out: Out = None,
    changes: Set = None,
    resume: Resume = False,
    json: Json = False,
) -> None:
    """Take part as one site. --set says how to read the data, or else sets a condition."""
    with guarded():
        result = cutlayer.join(
            address,
            keys=keys,
            data=data,
            model=model,
            overrides=overrides_of(changes),
            out=out,
            resume=resume,
            wait=wait,
        )
    show_result(result, json)
