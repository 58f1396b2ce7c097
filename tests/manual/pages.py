"""The examples in the README and the manual, as a reader would copy them."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from cutlayer.cli import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text_of(page))


def commands(page):
    """The arguments of each line that calls cutlayer."""
    script = "".join(blocks(page, "(?:sh|console)")).replace("\\\n", " ")
    lines = re.findall(r"(?m)^(?:\$ )?cutlayer (.*)", script)
    return [shlex.split(line.rstrip("&"), comments=True) for line in lines]


def typed(*arguments):
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout
