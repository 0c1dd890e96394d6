"""What every command shares: argument parsing, progress lines, and one line for an input error."""

import argparse
import dataclasses
import errno
import io
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, get_args

from sources.clip import ReadOptions
from sources.files import InputError
from sources.skeleton import AXES, LAYOUTS

MAX_SEED = 2**31

type Flags = dict[str, Any]  # by the name of their field


class Parser(argparse.ArgumentParser):
    """Raises InputError where argparse would print its usage and exit."""

    def __init__(self, description: str | None, prog: str | None = None, **options: Any) -> None:
        options["formatter_class"] = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, suggest_on_error=True, **options)
        # The pattern of values that begin with a hyphen. Without the axes, `--up -y` would fail.
        self._negative_number_matcher = re.compile(r"-(\.?\d|[xyz]$)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def make_number_parser(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    """Return the argparse `type` of a finite int or float from `low` to `high`."""

    def parse_number(text: str) -> float:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse_number.__name__ = kind.__name__  # argparse prints "invalid int value"
    return parse_number


parse_index = make_number_parser(int, 0)
parse_count = make_number_parser(int, 1)


def parse_image_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[xX*,]([1-9]\d*)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be WIDTHxHEIGHT, such as 1280x720, not {text}")
    return int(match[1]), int(match[2])


def add_reading_flags(parser: Parser) -> None:
    """Add the fields of sources.clip.ReadOptions."""
    add = parser.add_argument_group("what the files do not state (a run stores it)").add_argument
    add("--scale", type=make_number_parser(float, 1e-9), help="metres per unit (BVH: estimated)")
    add("--fps", type=make_number_parser(float, 1, 2000), help="frame rate of files that lack one")
    add("--up", type=str.lower, choices=AXES, help="the files' up axis (BVH: estimated)")
    add("--floor", type=make_number_parser(float, -1e6), metavar="Z", help="its height in metres")
    add("--image-size", type=parse_image_size, metavar="WxH", help="for landmarks in pixels")
    add("--layout", choices=LAYOUTS, help="the skeleton of numbered landmarks")
    add("--drop-joints", metavar="A,B", help="joints to leave out, such as an often hidden ear")


def get_read_options(flags: object) -> ReadOptions:
    return ReadOptions(**get_explicit_flags(flags, ReadOptions))


# Flags from the fields of a dataclass -------------------------------------------------------------


def flag(default: Any, help: str, allowed: Collection[str] | tuple[float, float] = ()) -> Any:
    """Declare a field with its --help text, and its choices or its lowest and highest value."""
    return dataclasses.field(default=default, metadata={"help": help, "allowed": allowed})


def get_field_parser(field: dataclasses.Field) -> Any:
    """int for `int` and for `int | None`, and so on. Numbers are checked against their bounds."""
    kind = (get_args(field.type) or [field.type])[0]
    allowed = field.metadata.get("allowed")
    return make_number_parser(kind, *allowed) if allowed and kind in (int, float) else kind


def add_flags(parser: Parser, dataclass: Any, *names: str) -> None:
    """Add a flag for each field, or for those in `names`.

    A flag that is not given is None, so that a recipe or a stored run can fill it in.
    """
    for field in dataclasses.fields(dataclass):
        if hasattr(ReadOptions, field.name) or (names and field.name not in names):
            continue
        add = partial(parser.add_argument, format_flag(field.name), help=field.metadata.get("help"))
        kind = get_field_parser(field)
        if kind is bool:
            add(action=argparse.BooleanOptionalAction)
        elif kind is str:
            add(choices=field.metadata.get("allowed") or None)
        else:
            add(type=kind)


def get_explicit_flags(flags: object, dataclass: Any) -> Flags:
    """Return those of a dataclass's fields that were given."""
    keys = (field.name for field in dataclasses.fields(dataclass))
    return {key: value for key in keys if (value := getattr(flags, key, None)) is not None}


def format_flag(key: str, value: Any = True) -> str:
    """The command-line word that gives this value: --polish, --no-polish or --steps=10."""
    if value is False:
        key = f"no_{key}"
    text = "x".join(map(str, value)) if isinstance(value, tuple) else value
    return f"--{key.replace('_', '-')}" + ("" if isinstance(value, bool) else f"={text}")


# Output -------------------------------------------------------------------------------------------


def format_duration(seconds: float) -> str:
    """h:mm:ss, or mm:ss below an hour."""
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def suggest_command(script: str, *arguments: object) -> str:
    """Format a command line, quoted for this system's shell."""
    join_words = subprocess.list2cmdline if os.name == "nt" else shlex.join
    program = "motioncue {} " if "MOTIONCUE_INSTALLED" in os.environ else "python {}.py "
    return program.format(script) + join_words(map(str, arguments))


class Progress:
    """One updating line in a terminal; at most ten plain lines in a pipe."""

    def __init__(self, label: str, total: int, initial_count: int = 0) -> None:
        self.label, self.total = label, total
        self.initial_count = self.printed_count = initial_count
        self.start_time = self.print_time = time.monotonic()

    def print_update(self, count: int, detail: str = "") -> None:
        now = time.monotonic()
        is_finished = count >= self.total
        is_terminal = sys.stdout.isatty()
        is_new_decile = count * 10 // self.total > self.printed_count * 10 // self.total
        is_due = now - self.print_time > (0.2 if is_terminal else 1)
        if not is_finished and not (is_due and (is_terminal or is_new_decile)):
            return
        self.print_time = now
        self.printed_count = count
        elapsed = now - self.start_time
        remaining = elapsed / (count - self.initial_count) * (self.total - count)
        timing = f"{format_duration(remaining)} left"
        if is_finished:
            timing = f"took {format_duration(elapsed)}"
        line = f"{self.label} {count:,}/{self.total:,}  {timing}  {detail}".rstrip()
        if is_terminal:
            columns = shutil.get_terminal_size().columns - 1
            line = f"\r{line[:columns]:<{columns}}"
        print(line, end="\n" if is_finished or not is_terminal else "", flush=True)


class Pipe(io.FileIO):
    """Under `train.py | head` the reader closes the pipe early. The training must go on."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows raises EINVAL
                raise
            return len(data)


def run_command(main: Callable[[], object]) -> None:
    """Call `main`. An InputError becomes one line; an error in code keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        if not sys.stdout.isatty():
            pipe = io.BufferedWriter(Pipe(sys.stdout.fileno(), "w", closefd=False))
            sys.stdout = io.TextIOWrapper(pipe, sys.stdout.encoding)
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main()
    except InputError as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt as interrupt:
        print(f"\ninterrupted{''.join(interrupt.args)}", file=sys.stderr)
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        # torch's allocators raise a RuntimeError, each with a fixed phrase.
        allocator_phrase = "DefaultCPUAllocator: |(CUDA|MPS backend) out of memory"
        if isinstance(error, RuntimeError) and not re.search(allocator_phrase, str(error)):
            raise
        sys.exit("error: out of memory; try a smaller --batch, fewer --samples or less data")
