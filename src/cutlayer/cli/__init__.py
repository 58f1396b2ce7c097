"""The command line: parse, call the API, print."""

from cutlayer.cli.commands import app


def main() -> None:
    app(prog_name="cutlayer")
