"""What all commands share: exit handling, output path checks and result tables.

This module does not import torch.
"""

import csv
import gc
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from subcat_torch.errors import InputError, WeightsUnavailableError
from subcat_torch.utils.files import check_replaceable
from subcat_torch.utils.text import escape_csv_formula

if TYPE_CHECKING:
    from subcat_torch.data.errors import ImageDecodeError

EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE
FULL_COLLECTION_THRESHOLD = 1000  # younger-generation collections per full collection
DECIMALS = 8  # the probabilities of hundreds of classes still sum to 1 within 1e-6


def list_flag_advice(error: BaseException, flags: Collection[str]) -> list[str]:
    """Return a sentence for each flag that would fix `error`. Lower layers name no flags.

    Args:
        error: Any exception.
        flags: The running command's flags, as argparse names them: "skip_unreadable".
    """
    from subcat_torch.data.download import DownloadError
    from subcat_torch.data.errors import (
        LabelEncodingError,
        UnreadableImagesError,
        ValueRangeError,
    )

    causes = [error, *(error.errors if isinstance(error, UnreadableImagesError) else ())]
    advice_table = (
        (ValueRangeError, "range", "Pass --range [BLACK,]WHITE, as in --range 4095."),
        (UnreadableImagesError, "skip_unreadable", "Fix the files, or pass --skip-unreadable."),
        (LabelEncodingError, "encoding", "Pass --encoding NAME, as in --encoding cp1252."),
        (WeightsUnavailableError, "weights", "Pass --weights FILE to use a local file."),
        (WeightsUnavailableError, "preset", "--preset classic needs no weights."),
        (DownloadError, "dtd", "For this command, point --dtd at an unpacked copy."),
    )
    return [
        advice
        for error_type, flag, advice in advice_table
        if flag in flags and any(isinstance(cause, error_type) for cause in causes)
    ]


def format_image_error(error: "ImageDecodeError", with_name: bool = True) -> str:
    """Return one image's error with flag advice: a sentence, or the `error` column's text."""
    advice = list_flag_advice(error, ["range"])  # every command that reads images has it
    return " ".join([str(error), *advice]) if with_name else ". ".join([error.reason, *advice])


@contextmanager
def handle_cli_errors(flags: Collection[str] = ()) -> Iterator[None]:
    """Exit with a message and status 1 on bad input, and with status 130 on Ctrl-C.

    Args:
        flags: As for `list_flag_advice`.
    """
    warnings.filterwarnings("ignore", module="PIL")  # the decoder reports those files itself
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit("\n".join([f"Error: {error}", *list_flag_advice(error, flags)]))
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


@contextmanager
def handle_broken_pipe() -> Iterator[None]:
    """Exit silently with status 141 if the reader of standard output closes it."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # The interpreter flushes standard output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BROKEN_PIPE)


def configure_garbage_collector() -> None:
    """Make full collections rare. For entry points only, as the threshold is global.

    With torch and timm loaded, full collections take a third of the import and exit time.
    """
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)


def check_output_path(path: Path, kind: str, is_same_kind: Callable[[Path], bool]) -> None:
    """Raise InputError, before any computation, if a command could not or must not write `path`.

    Args:
        path: The output file. Its parent directories need not exist.
        kind: The file type, for messages, such as "model".
        is_same_kind: Whether an existing file has that type, and so may be replaced.
    """
    check_replaceable(path, kind, is_same_kind)
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    try:
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"Cannot write the {kind} in {directory}: {error.strerror}.") from None


class TableWriter:
    """Writes rows to standard output as CSV or JSON Lines, and flushes after each.

    Args:
        columns: The field names. CSV gets them as a header at once.
        output_format: "csv" or "jsonl".
    """

    def __init__(self, columns: Sequence[str], output_format: str = "csv"):
        self.columns, self.output_format = columns, output_format
        self._csv_writer = csv.writer(sys.stdout, lineterminator="\n")
        if output_format == "csv":
            self._csv_writer.writerow(columns)

    def write_row(self, row: Mapping[str, Any]) -> None:
        """Write one row. A column that `row` lacks is empty in CSV and null in JSON."""
        if self.output_format == "csv":
            self._csv_writer.writerow(_format_cell(row.get(name, "")) for name in self.columns)
        else:
            print(json.dumps({name: _round_float(row.get(name)) for name in self.columns}))
        sys.stdout.flush()


def list_ranked_columns(name: str, count: int) -> list[str]:
    """Return `count` column names: NAME, NAME_2, NAME_3 and so on."""
    return [f"{name}_{rank}" if rank > 1 else name for rank in range(1, count + 1)]


def _round_float(value: Any) -> Any:
    return round(value, DECIMALS) if isinstance(value, float) else value


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.{DECIMALS}f}"
    return escape_csv_formula(value) if isinstance(value, str) else str(value)
