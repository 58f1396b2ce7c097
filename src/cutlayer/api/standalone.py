"""Apply the model in this folder to new rows: python predict.py DATA [--out FILE]

DATA is a CSV file for a model of tables or texts. Otherwise it is an .npz or .npy file, or images.
This needs numpy and onnxruntime. Texts also need tokenizers, and image files Pillow.

From Python, `Model().predict(rows)` takes a mapping from names to columns, texts, or an array.

A cell is read as `cutlayer predict` reads it, or else it is refused.
"""

import argparse
import csv
import io
import json
import re
import sys
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

FORMAT = 1  # of model.json
_BATCH_VALUES, _BATCH_TEXTS, _PADDING = 500_000, 16, -1
_SPACES = " \t\n\r\0\xa0\ufeff\u200b\u3000\x1a"
_FLOAT = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9]\d{0,2}(%s\d{3})+(%s\d*)?"
_UNIT = "[$€£¥%]"
_TIME = r"(?:[ T](\d{1,2}):(\d\d)(?::(\d\d)(?:\.\d+)?)?(?:Z|([-+]\d\d:?\d\d))?)?"
_DURATION = r"(-)?(?:(\d+):([0-5]\d)|(\d+)):([0-5]\d(?:[.,]\d+)?)"
_DATES = {
    "ymd": r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)",
    "dmy": r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})",
    "mdy": r"(\d\d?)[-/](\d\d?)[-/](\d{4})",
}
_DATES_IN_WORDS = {
    "%d %B %Y": r"\d\d? [A-Za-z]{3,9} \d{4}",
    "%d-%B-%Y": r"\d\d?-[A-Za-z]{3,9}-\d{4}",
    "%B %d, %Y": r"[A-Za-z]{3,9} \d\d?, \d{4}",
}


class UnreadableError(ValueError):
    """The rows cannot be read, or could be read in more than one way."""


class Table:
    """A table holds its cells as text, with "" where there is none."""

    def __init__(
        self, columns: Mapping[Any, Any], lines: Sequence[int] = (), separator: str = ""
    ) -> None:
        if any(isinstance(columns[n], str) or not np.iterable(columns[n]) for n in columns):
            raise UnreadableError("Give a list of cells for each column, even for one row.")
        self.names = {_folded(name).strip(): str(name) for name in columns}
        self.cells = {
            key: list(map(_text, columns[n])) for key, n in zip(self.names, columns, strict=False)
        }
        sizes = {len(own) for own in self.cells.values()}
        if len(self.names) < len(list(columns)) or len(sizes) != 1 or sizes == {0}:
            raise UnreadableError("The columns need distinct names, and one length above 0.")
        self.lines, self.separator = lines or range(1, sizes.pop() + 1), separator

    def column(self, name: str) -> list[str]:
        if (key := _folded(name).strip()) not in self.cells:
            raise UnreadableError(f"There is no column {name!r}.")
        return self.cells[key]

    def fault(self, name: str, row: int, cause: str) -> UnreadableError:
        cell = self.column(name)[row]
        return UnreadableError(f"Row {self.lines[row]}: {cell!r:.60} in column {name!r} {cause}.")

    @cached_property
    def decimal_marks(self) -> set[str]:
        return {mark for own in self.cells.values() for mark in _marks(_readings(own[:10_000]))}


class Model:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.folder, self.notes = Path(folder), list[str]()
        self.description = json.loads((self.folder / "model.json").read_bytes())
        if self.description["format"] != FORMAT:
            raise UnreadableError(
                "model.json has another format. Use the script that came with it."
            )
        self._session = onnxruntime.InferenceSession(
            str(self.folder / "model.onnx"), providers=["CPUExecutionProvider"]
        )

    def predict(self, rows: Any) -> dict[str, Any]:
        """Return `prediction` or `risk`, and any `probabilities`, as arrays with a row axis."""
        graph, parts = self.description["graph"], []
        for x in self._batches(rows):
            outputs = self._session.run(None, {graph["input"]: x})
            if not all(np.isfinite(own).all() for own in outputs):
                raise UnreadableError("A row's values are too large for the model to score.")
            parts.append(self._decoded({n: outputs[i] for i, n in enumerate(graph["outputs"])}))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def encode(self, rows: Any) -> Any:
        """Return the input of model.onnx."""
        description, self.notes = self.description, []
        if "array" in description:
            return _array_inputs(np.asarray(rows), description["array"], description["graph"])
        if "text" in description:
            return self._token_ids(rows)
        table = rows if isinstance(rows, Table) else Table(rows)
        return features(table, description["table"], self.notes).astype(
            description["graph"]["dtype"]
        )

    def _batches(self, rows: Any) -> Iterator[Any]:
        x = self.encode(rows)
        size = _BATCH_TEXTS if "text" in self.description else max(1, _BATCH_VALUES // x[0].size)
        return (x[start : start + size] for start in range(0, len(x), size))

    def _token_ids(self, texts: Any) -> Any:
        from tokenizers import Tokenizer

        spec = self.description["text"]
        texts = texts.column(spec["column"]) if isinstance(texts, Table) else texts
        if not (isinstance(texts, list | tuple) and texts):
            raise UnreadableError("Give a list of one or more texts.")
        encoded = Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode_batch(texts)
        rows = [own.ids or [spec["empty"]] for own in encoded]
        width = max(2, *map(len, rows))
        return np.array([row + [_PADDING] * (width - len(row)) for row in rows], np.int64)

    def _decoded(self, outputs: dict[str, Any]) -> dict[str, Any]:
        task, classes = self.description["task"], np.array(self.description["classes"])
        chances, threshold = outputs.get("probabilities"), self.description["threshold"]
        if chances is None:
            return {n: own[:, 0] if own.shape[1:] == (1,) else own for n, own in outputs.items()}
        if task == "segmentation":
            return {"prediction": classes[chances.argmax(axis=1)]}
        if task == "multi-label":
            return {"prediction": (chances > 0.5).astype(np.int64), "probabilities": chances}
        found = {"prediction": classes[outputs["scores"].argmax(axis=1)], "probabilities": chances}
        if threshold is not None:
            found["decision"] = classes[(chances[:, 1] >= threshold).astype(np.int64)]
        return found


def features(table: Table, spec: Any, notes: list[str]) -> Any:
    each = (_features(table, column, spec, notes) for column in spec["columns"])
    return np.stack([feature for own in each for feature in own], axis=1).astype(float)


def _features(table: Table, column: Any, spec: Any, notes: list[str]) -> Iterator[Any]:
    name, kind = column["name"], column["kind"]
    absent = {"", *spec["missing"], *(_folded(own).strip() for own in column["missing"])}
    absent |= set() if kind == "category" else set(spec["missing_unless_category"])
    codes = set(map(_float, column["missing"])) - {None}
    cells = [
        "" if own.lower() in absent or _float(re.sub(r",(\d\d?)$", r".\1", own)) in codes else own
        for own in table.column(name)
    ]
    if kind == "category":
        places = {_category(own): place for place, own in enumerate(column["categories"])}
        found = np.array([places.get(_category(own), -1) if own else -2 for own in cells])
        if unknown := (found == -1).sum():
            notes.append(f"{unknown:,} cell(s) of {name!r} have an unknown category.")
        yield from (found == place for place in range(len(column["categories"])))
    else:
        values = _READERS[kind](table, name, cells, spec)
        for row, value in enumerate(values):
            if cells[row] and (value is None or not abs(value) < 1e100):
                raise table.fault(name, row, f"is not a {kind}")
        scaled = np.nan_to_num((np.array(values, float) - column["mean"]) / column["scale"])
        if clamped := (abs(scaled) > spec["limit"] + 1e-9).sum():
            notes.append(f"{clamped:,} cell(s) of {name!r} are outside its range, and are clamped.")
        yield scaled.clip(-spec["limit"], spec["limit"])
    if column["flags_missing"]:
        yield np.array([not own for own in cells])


def _text(cell: Any) -> str:
    is_missing = cell is None or (isinstance(cell, float) and cell != cell)
    return "" if is_missing else str(cell).strip(_SPACES)


def _folded(text: Any) -> str:
    return re.sub(r"[^\S\x1c-\x1f]+", " ", unicodedata.normalize("NFKC", str(text)).lower())


def _float(text: str) -> float | None:
    return float(text) if re.fullmatch(_FLOAT, text) else None


def _category(cell: str) -> str:
    """Give all spellings of a value one text, such as "1" and "1.0", or "Male" and "male"."""
    text = re.sub(r"^(-?\d*),(\d\d?)$", r"\1.\2", _folded(cell))
    number = None if re.match(r"\d+e\d", text) else _float(text)
    return repr(number) if number is not None and abs(number) < 1e15 else text


def _readings(cells: Sequence[str]) -> list[dict[str, float]]:
    """Read each cell under each decimal mark that fits it. A unit that all cells have goes."""
    texts = [re.sub("^[\u2212\u2013]", "-", unicodedata.normalize("NFKC", own)) for own in cells]
    if len({"".join(re.findall(_UNIT, own)[:1]) for own in texts if own}) == 1:
        texts = [re.sub(f" ?{_UNIT} ?", "", own, count=1) for own in texts]
    return [dict(_under_each_mark(text)) for text in texts]


def _under_each_mark(text: str) -> Iterator[tuple[str, float]]:
    text = re.sub(r"^(\d[\d., ]*)-$", r"-\1", re.sub(r"^\((\d.*)\)$", r"-\1", text))
    if re.fullmatch(_GROUPED % ("[ '\u2019]", "[.,]"), text):
        text = re.sub("[ '\u2019]", "", text)
    for mark, other in (".", ","), (",", "."):
        fits = other not in text or re.fullmatch(_GROUPED % (f"[{other}]", f"[{mark}]"), text)
        if fits and (value := _float(text.replace(other, "").replace(",", ".", 1))) is not None:
            yield mark, value


def _marks(readings: Sequence[Mapping[str, float]]) -> set[str]:
    """Find the decimal marks that some cell cannot be read without."""
    return {mark for own in readings if len(own) == 1 for mark in own}


def _numbers(table: Table, name: str, cells: list[str], spec: Any) -> list[float | None]:
    if any(re.fullmatch(_DURATION, own, re.ASCII) for own in cells):
        return _durations(table, name, cells)
    readings, mark = _readings(cells), spec["decimal"]
    unclear = [row for row, own in enumerate(readings) if len(set(own.values())) > 1]
    if unclear and not mark:
        marks, has_commas = _marks(readings) or table.decimal_marks, "," in "".join(cells)
        is_usual = table.separator == "," or not (table.separator == ";" or has_commas)
        if marks == {","} and spec["limit"] != 1:
            mark = ","
        elif marks != {"."} and (marks or not is_usual):
            cause = "may have a decimal mark or a thousands mark. Say which with --decimal"
            raise table.fault(name, unclear[0], cause)
    return [own.get(mark or ".", next(iter(own.values()), None)) for own in readings]


def _durations(table: Table, name: str, cells: list[str]) -> list[float | None]:
    """Read h:mm:ss and m:ss as seconds."""
    values: list[float | None] = []
    for row, cell in enumerate(cells):
        if not (parts := re.fullmatch(_DURATION, cell, re.ASCII)):
            if cell:
                raise table.fault(name, row, "is not a duration, as other cells are")
            values.append(None)
            continue
        hours, minutes, seconds = parts[2] or 0, parts[3] or parts[4], parts[5].replace(",", ".")
        total = float(seconds) + 60 * float(minutes) + 3600 * float(hours)
        values.append(-total if parts[1] else total)
    short = [row for row, cell in enumerate(cells) if cell.count(":") == 1]
    if 0 < len(short) < sum(map(bool, cells)) and all((values[r] or 0) < 24 * 60 for r in short):
        raise table.fault(name, short[0], "may be hours and minutes. Write it as h:mm:ss")
    return values


def _days(table: Table, name: str, cells: list[str], spec: Any) -> list[float | None]:
    """Read dates as days from 1970."""
    iso, by_day, by_month = ([_day(own, order) for own in cells] for order in _DATES)
    for row in range(len(cells)) if by_day.count(None) == by_month.count(None) else ():
        if None not in (by_day[row], by_month[row]) and by_day[row] != by_month[row]:
            raise table.fault(name, row, "may have the day or the month first. Write 2024-01-31")
    likelier = min(by_day, by_month, key=lambda own: own.count(None))
    found = ((iso[row], likelier[row], _day_in_words(own)) for row, own in enumerate(cells))
    return [next((day for day in days if day is not None), None) for days in found]


def _day(cell: str, order: str) -> float | None:
    if not (parts := re.fullmatch(_DATES[order] + _TIME, cell, re.ASCII)):
        return None
    date = "-".join(parts[1 + order.index(part)] for part in "ymd")
    time = ":".join(parts[index] or "0" for index in (4, 5, 6))
    return _parsed(f"{date} {time}{parts[7] or 'Z'}", "%Y-%m-%d %H:%M:%S%z")


def _day_in_words(cell: str) -> float | None:
    forms = (form for form, shape in _DATES_IN_WORDS.items() if re.fullmatch(shape, cell, re.ASCII))
    days = (_parsed(f"{cell}Z", f"{f}%z") for form in forms for f in (form, form.replace("B", "b")))
    return next((day for day in days if day is not None), None)


def _parsed(text: str, form: str) -> float | None:
    with suppress(ValueError):
        return datetime.strptime(text, form).timestamp() / 86_400
    return None


_READERS: dict[str, Callable[..., list[float | None]]] = {"number": _numbers, "date": _days}


def read_csv(path: Path, description: Any) -> Table:
    """Read a table with a header, or with the training file's columns in their order."""
    spec, text = description.get("table") or description["text"], _decoded(path.read_bytes())
    needed = [own["name"] for own in spec["columns"]] if "columns" in spec else [spec["column"]]
    names = {_folded(name).strip() for name in spec["layout"]}
    for separator in "\t;|,":
        rows = _rows(text, separator)
        lines, first = list(rows), next(iter(rows.values()), [])
        if len({len(row) for row in rows.values()}) != 1 or (len(first) < 2 and separator != ","):
            continue
        header = _distinct(first)
        found = {_folded(name) for name in header}
        # Numbers name the columns of a file that had no header, and pandas writes them as one.
        if all(map(str.isdecimal, names)):
            has_header = len(first) > 4 and first == list(map(str, range(len(first))))
        else:
            has_header = any(_folded(cell) in names and not cell.isdecimal() for cell in first)
        if has_header and (lacking := [n for n in needed if _folded(n).strip() not in found]):
            raise UnreadableError(f"{path} has no column {lacking[0]!r}.")
        if has_header:
            lines = [line for line in lines if rows[line] != first]
        elif not (header := _names_by_position(first, spec, needed)):
            continue
        for line in (*lines[:1], *lines[-1:]):
            if len(first) > 1 and not any(rows[line][1:]) and _float(rows[line][0]) is None:
                raise UnreadableError(f"Row {line} may be a remark. Remove it.")
        columns = {name: [rows[line][at] for line in lines] for at, name in enumerate(header)}
        return Table(columns, lines, separator)
    raise UnreadableError(
        f"{path} is not a CSV file whose rows all have one width, and whose first row names the "
        f"columns: {', '.join(needed):.300}."
    )


def _decoded(content: bytes) -> str:
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    for encoding in ("utf-16",) if is_wide else ("utf-8-sig", "cp1252"):
        with suppress(UnicodeError):
            if "\0" not in (text := content.decode(encoding)) and not text.startswith("ï»¿"):
                return re.sub(r"\r\n?", "\n", text)
    raise UnreadableError("The file is not text in a known encoding. Save it as CSV, in UTF-8.")


def _rows(text: str, separator: str) -> dict[int, list[str]]:
    """Return the rows that are not blank by their line, or none if the quotes are wrong."""
    lines = text.split("\n")
    filled = [line for line in lines if line.strip()]
    is_even = len({line.count(separator) for line in filled}) == 1
    if separator == "\t" and is_even and any(line.count('"') % 2 for line in filled):
        rows = dict(enumerate((line.split("\t") for line in lines), start=1))
    else:
        file = io.StringIO(text)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            rows = {reader.line_num: row for row in reader}  # noqa: B035 - it counts on
        except csv.Error:
            return {}
    return {line: cells for line, row in rows.items() if any(cells := list(map(_text, row)))}


def _distinct(header: Sequence[str]) -> list[str]:
    """Name a blank by its index, and a second "age" as "age (2)"."""
    names: dict[str, str] = {}
    for index, cell in enumerate(header):
        name = base = " ".join(cell.split()) or str(index)
        repeat = 1
        while _folded(name) in names:
            repeat += 1
            name = f"{base} ({repeat})"
        names[_folded(name)] = name
    return list(names.values())


def _names_by_position(first: list[str], spec: Any, needed: list[str]) -> list[str]:
    """Name the columns of a file with no header, if its first row surely is data."""
    layout = spec["layout"]
    unlabelled = [name for name in layout if name not in spec["outcomes"]]
    layouts = layout, unlabelled, [name for name in layout if name in needed]
    names: list[str] = next((own for own in layouts if len(own) == len(first)), [])
    for column in spec.get("columns", ()) if set(needed) <= set(names) else ():
        cell, known = first[names.index(column["name"])], column.get("categories")
        if _category(cell) in map(_category, known) if known else _readings([cell])[0]:
            return names
    return []


def _array_inputs(x: Any, spec: Any, graph: Any) -> Any:
    if x.dtype.kind not in "biuf" or not x.size or not x.ndim or not np.isfinite(x).all():
        raise UnreadableError("The rows should be an array of finite numbers.")
    moved, shape = np.moveaxis(x, -1, 1) if x.ndim > 3 else x, tuple(graph["shape"])
    is_last = x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3, 4)
    usual = moved if is_last else x
    orders = {True: (moved, x), False: (x, usual), None: (usual,)}[spec["channels_moved"]]
    if not (fitting := [own for own in orders if shape in (own.shape[1:], (1, *own.shape[1:]))]):
        raise UnreadableError(f"The rows have shape {x.shape[1:]}, and the model takes {shape}.")
    x = fitting[0].reshape(-1, *shape)
    if graph["dtype"] == "int64" and x.dtype.kind == "f":
        raise UnreadableError("The model takes ids, so the rows should be whole numbers.")
    if scaling := spec["scaling"]:
        x = (x - scaling["mean"]) / scaling["scale"]
    is_pixels = x.dtype == np.uint8 and graph["dtype"] != "int64"
    return np.ascontiguousarray(x / 255 if is_pixels else x, graph["dtype"])


def read_array(path: Path) -> Any:
    stored = np.load(path, allow_pickle=False)
    if isinstance(stored, np.ndarray):
        return stored
    names = {name.lower(): name for name in stored} | {name: name for name in stored}
    for name in ("x", "x_test", *(stored if len(stored) == 1 else ())):
        if name in names:
            return stored[names[name]]
    raise UnreadableError(f"{path} needs an array named x.")


def read_image(path: Path, shape: Sequence[int]) -> Any:
    """Read an image upright, on white, and scaled and cropped to the model's size."""
    from PIL import Image, ImageOps

    is_last = len(shape) == 3 and shape[0] not in (1, 3)
    channels, *size = (shape[-1], *shape[:-1]) if is_last else (1, *shape)[-3:]
    with Image.open(path, formats=("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")) as stored:
        image = ImageOps.exif_transpose(stored)
    if len(shape) not in (2, 3) or channels not in (1, 3) or image.mode.startswith(("I", "F")):
        raise UnreadableError(f"{path} has over 8 bits a value, or the model takes no images.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (size[1], size[0]))
    pixels = np.asarray(image).reshape(*size, channels)
    return (pixels if is_last else pixels.transpose(2, 0, 1)).reshape(shape)


def _read(model: Model, paths: list[Path]) -> tuple[Any, dict[str, Any]]:
    """Return the rows, and the columns that tell which row is which."""
    description, (path, *others) = model.description, paths
    if "array" in description and path.suffix.lower() not in (".npz", ".npy"):
        description["array"]["channels_moved"] = False  # they are read in the model's order
        shape = description["graph"]["shape"]
        return np.stack([read_image(own, shape) for own in paths]), {"file": list(map(str, paths))}
    if others:
        raise UnreadableError("Give one file at a time, unless they are images.")
    if "array" in description:
        return (x := read_array(path)), {"row": range(len(x) if x.ndim else 0)}
    table, spec = read_csv(path, description), description.get("table") or description["text"]
    used = [own["name"] for own in spec["columns"]] if "columns" in spec else [spec["column"]]
    unused = [key for key in table.names if key not in [_folded(name).strip() for name in used]]
    copied = {table.names[key]: table.cells[key] for key in unused}
    copied = {f"{name} (input)" if name == "row" else name: own for name, own in copied.items()}
    return table, {"row": range(len(table.lines)), **copied}


def _as_csv(columns: dict[str, Any], found: dict[str, Any], classes: list[Any]) -> str:
    own: dict[str, Any] = {}
    for name, array in found.items():
        if array.ndim > 2:
            raise UnreadableError("Each prediction is an array. Give --out a name ending in .npz.")
        keys = classes if "probabilities" in found else range(array[0].size)
        stem = "probability" if name == "probabilities" else name
        titles = [name] if array.ndim == 1 else [f"{stem}_{key}" for key in keys]
        own |= {title: array.reshape(len(array), -1)[:, at] for at, title in enumerate(titles)}
    header = [*(f"{name} (input)" if name in own else name for name in columns), *own]
    text = io.StringIO()
    rows = (header, *zip(*columns.values(), *own.values(), strict=True))
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def main() -> None:
    parser = argparse.ArgumentParser(description="Apply the model in this folder to new rows.")
    parser.add_argument("data", nargs="+", type=Path, help="A CSV, .npz or .npy file, or images.")
    parser.add_argument("--out", type=Path, help="A new .csv or .npz file. Default: the terminal.")
    parser.add_argument("--decimal", choices=list(".,"), help="The decimal mark in a table.")
    given = parser.parse_args()
    try:
        model = Model()
        if given.decimal:
            model.description.get("table", {})["decimal"] = given.decimal
        rows, columns = _read(model, given.data)
        found, content = model.predict(rows), io.BytesIO()
        if given.out and given.out.suffix.lower() == ".npz":
            np.savez_compressed(content, **found, classes=model.description["classes"])
        else:
            content.write(_as_csv(columns, found, model.description["classes"]).encode())
        with given.out.open("xb") if given.out else sys.stdout.buffer as file:
            file.write(content.getvalue())
    except (ValueError, OSError, EOFError, ImportError, zipfile.BadZipFile) as error:
        parser.exit(2, f"Error: {error}\n")
    sys.stderr.writelines(f"{note}\n" for note in model.notes)


if __name__ == "__main__":
    main()
