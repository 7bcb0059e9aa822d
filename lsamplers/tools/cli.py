"""The `lsamplers` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from lsamplers.core import __version__

_COLUMNS = ("labels", "lengths", "weights")


def _count(text: str) -> int:
    number = float(text) if "e" in text.lower() else int(text)
    if number % 1:
        raise ValueError(text)
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lsamplers", description="See what a run did, or what a config would do.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="where each loader stands in a checkpoint")
    inspect.add_argument("checkpoint", type=Path)
    inspect.add_argument("--json", action="store_true", help="print JSON, for scripts")
    preview = commands.add_parser("preview", help="the first epoch that a config would give")
    preview.add_argument("config", type=Path)
    preview.add_argument("overrides", nargs="*", metavar="key=value")
    preview.add_argument("--size", type=_count, help="the number of samples")
    preview.add_argument("--sizes", type=_count, nargs="+", metavar="N", help="the sizes of the sources or shards")
    for name in _COLUMNS:
        preview.add_argument(
            f"--{name}", type=Path, metavar="FILE", help="a CSV or TSV table, a .npy file, or one value a line"
        )
    preview.add_argument("--column", metavar="NAME", help="the table's column (default: the one that the config names)")
    preview.add_argument("--world-size", type=_count, default=1, help="the number of ranks")
    return parser


def _run(options: argparse.Namespace) -> str:
    if options.command == "inspect":
        from lsamplers.tools import inspection

        report = inspection.inspect_checkpoint(options.checkpoint)
        return json.dumps(report, indent=2) if options.json else inspection.as_text(report)
    from lsamplers.tools import preview  # only this one needs Lightning, which is slow to import

    files = {name: path for name in _COLUMNS if (path := getattr(options, name))}
    shape = preview.Shape(options.size, options.sizes, files, options.column)
    return preview.preview(options.config, options.overrides, shape, options.world_size)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (options.command != "preview" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow an option
        options.overrides += rest
    try:
        print(_run(options))
    except (ValueError, OSError, EOFError) as error:
        print(f"lsamplers: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
