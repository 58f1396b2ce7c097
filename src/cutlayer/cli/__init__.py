"""The command line: parse, call the API, print."""

import io
import sys

from cutlayer.cli.commands import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's encoding may lack "±" or "ε"
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="cutlayer")
