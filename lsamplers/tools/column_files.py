"""The labels, lengths and weights that `preview` is given as files."""

import csv
import io
import re
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from lsamplers.samplers.columns import Array, read_amounts, read_labels

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def read_column_file(argument: str, path: Path, asked: str | None, configured: str | None) -> Array:
    """A table's column is the one that was `asked` for, or else the `configured` name's last part."""
    try:
        if path.suffix == ".npy":
            values = np.load(path)
        else:
            values = _cells(path, asked, (configured or argument).rpartition(".")[2])
        if argument == "labels":
            return read_labels(argument, _typed_labels(values) if isinstance(values, list) else values)
        if isinstance(values, list) and (text := next(filterfalse(_NUMBER.fullmatch, values), None)):
            raise ValueError(f"{argument} must be plain numbers, such as 1200 or 0.5, but one is {text!r:.80}.")
        return read_amounts(argument, np.array(values, np.float64))
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8, or as a .npy file.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _cells(path: Path, asked: str | None, configured: str) -> list[str]:
    text, delimiter = path.read_text(encoding="utf-8-sig"), _DELIMITERS.get(path.suffix.lower())
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    # One value a line may be saved as .csv too, and a number or a label that comes again is no header.
    if asked or (delimiter and lines and not _NUMBER.fullmatch(lines[0]) and lines.count(lines[0]) == 1):
        return _table_column(text, delimiter or ",", asked or configured)
    return _single_values(lines)


def _table_column(text: str, delimiter: str, name: str) -> list[str]:
    table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = [(table.line_num, cells) for row in table if any(cells := [cell.strip() for cell in row])]
    header = rows.pop(0)[1] if rows else []
    if header.count(name) != 1:
        raise ValueError(
            f"Its first row, split at {delimiter!r}, must name the column {name!r} once, but is {header!r:.200}. "
            "Choose another with --column, or save the table in that form."
        )
    at = header.index(name)
    for line, row in rows:
        if len(row) != len(header) or row[at] in ("", name):
            raise ValueError(
                f"Line {line} is {row!r:.200}, but must have {len(header)} cells and a value for {name!r}. "
                "Complete or remove it."
            )
    return [row[at] for _, row in rows]


def _single_values(lines: list[str]) -> list[str]:
    remedy = "It must hold one value a line, with no header. For a table, name its column with --column."
    if len(lines) > 1 and all(re.search("[,;\t]", line) for line in lines[1:]):
        raise ValueError(f"{lines[1]!r:.80} has several columns. {remedy}")
    if len(lines) > 1 and not _NUMBER.fullmatch(lines[0]) and all(map(_NUMBER.fullmatch, lines[1:])):
        raise ValueError(f"{lines[0]!r:.80} is no number, unlike the other lines. {remedy}")
    return lines


def _typed_labels(cells: list[str]) -> list[Any]:
    """Numbers must sort as they do in the dataset, or the preview would show other batches."""
    if all(map(_NUMBER.fullmatch, cells)):
        return [int(cell) if cell.lstrip("+-").isdigit() else float(cell) for cell in cells]
    return cells
