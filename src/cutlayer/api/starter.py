"""`init`."""

from pathlib import Path

from cutlayer.api.folders import Location
from cutlayer.errors import InputError


def init(name: Location = "experiment") -> Path:
    """Write a commented starter experiment to `name`.toml, and return its path."""
    path = Path(name).expanduser()
    if path.name in ("", ".."):
        path /= "experiment"
    if path.suffix != ".toml":
        path = path.with_name(f"{path.name}.toml")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(Path(__file__).with_name("starter.toml").read_bytes())
    except OSError as error:
        reason = "it exists already, so choose another name" if path.exists() else error.strerror
        raise InputError(f"Cannot write {path}: {reason}.") from error
    return path
