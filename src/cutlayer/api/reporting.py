"""`report`."""

from pathlib import Path
from typing import Any

from cutlayer.advice import AdviceFolder
from cutlayer.api.folders import Location, output_folder
from cutlayer.errors import InputError, RunError, describe
from cutlayer.reports import Record, read_records, read_sweep, write_report
from cutlayer.reports.page import write_advice_report
from cutlayer.training import storage

MOST_CELL_PAGES = 100  # a page takes a second or two, so a larger sweep draws only its own
_FORMATS = ("pdf", "png")


def report(*runs: Location, out: Location | None = None) -> Path:
    """Draw one run or sweep, or compare several, and return the page's path.

    One is drawn in its own folder, and several in a new one under `runs/`, unless `out` is given.
    """
    folders = list({Path(run).expanduser().resolve(): Path(run) for run in runs}.values())
    if not folders:
        raise InputError("Name at least one run folder.")
    if len(folders) == 1 and (out is None or Path(out).resolve() == folders[0].resolve()):
        return draw_in_place(folders[0])
    found = {record.folder.resolve(): record for run in folders for record in read_records(run)}
    with output_folder(out, "report") as folder:
        storage.require_free(folder, ("report.html", "figures"))
        return _write(list(found.values()), folder)


def draw_in_place(folder: Path) -> Path:
    if (advice := AdviceFolder(folder)).pilots.exists() and advice.summary.exists():
        return write_advice_report(storage.read_json(advice.summary), folder, _FORMATS)
    records = read_records(folder)
    cells = [record for record in records if record.folder != folder]
    for cell in cells if len(cells) <= MOST_CELL_PAGES else ():
        page, metrics = cell.folder / "report.html", cell.folder / "metrics.jsonl"
        if not page.exists() or page.stat().st_mtime < metrics.stat().st_mtime:
            _write([cell], cell.folder, formats=())
    return _write(records, folder, sweep=read_sweep(folder))


def draw_cell(folder: Path) -> None:
    _write(read_records(folder), folder, formats=())


def _write(
    records: list[Record],
    folder: Path,
    formats: tuple[str, ...] = _FORMATS,
    sweep: dict[str, Any] | None = None,
) -> Path:
    try:
        return write_report(records, folder, formats, sweep or {})
    except OSError as error:
        raise RunError(f"Writing the report to {folder} failed ({describe(error)}).") from error
