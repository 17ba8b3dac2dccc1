"""`npumat emulate CHIP -- COMMAND`: any program, over a virtual Rockchip NPU."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HELP = "run a program with a virtual Rockchip chip behind librknnrt.so"

_CHIPS = ("rk3588", "rk3576", "rk3562", "rk3566", "rk3568")
_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class _Command(argparse.Action):
    """Takes everything after CHIP, so that the command's options are never read as ours."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        words = list(values)
        end = words.index("--") if "--" in words else len(words)
        if words and words[0].startswith("-") and end:
            _options(argparse.ArgumentParser(prog=parser.prog)).parse_args(words[:end], namespace)
            words = words[end:]
        namespace.command = words[1:] if words[:1] == ["--"] else words


def _options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("--faults", metavar="LIST", help="as NPUMAT_FAULTS, such as fail=3,memory=512M,zeros")
    add("--trace", action="store_true", help="print each call, as NPUMAT_TRACE=1 does")
    add("--strict", action="store_true", help="exit with 1 after a leak or misuse")
    add("--library-dir", action="store_true", help="print the library's folder, for linking")
    add("--include-dir", action="store_true", help="print the headers' folder, for compiling")
    return parser


def configure(parser: argparse.ArgumentParser) -> None:
    forms = ("[options] -- COMMAND ...", "--library-dir", "--include-dir")
    parser.usage = "\n       ".join(f"%(prog)s CHIP {form}" for form in forms)
    parser.add_argument("chip", choices=_CHIPS, metavar="CHIP", help=", ".join(_CHIPS))
    _options(parser).add_argument(
        "command",
        nargs=argparse.REMAINDER,
        action=_Command,
        metavar="COMMAND",
        help="a program and its arguments",
    )


def run(args: argparse.Namespace) -> int:
    from emu import Faults
    from emu._dropin.build import library_folder
    from emu._rknn import create_runtime

    if args.library_dir + args.include_dir + bool(args.command) != 1:
        raise ValueError(
            "give either a command, as in `rk3588 -- ./program`, or --library-dir, or --include-dir"
        )
    if args.include_dir:
        print(_header_folder())
        return 0
    faults = Faults.from_environment() if args.faults is None else Faults.parse(args.faults)
    folder = library_folder(create_runtime(args.chip, faults))
    if args.library_dir:
        print(folder)
        return 0
    environment = _environment(args, folder)
    try:
        return (_supervise if args.strict else _exec)(args.command, environment)
    except OSError as error:
        print(f"npumat emulate: cannot run {args.command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _header_folder() -> Path:
    """Not include/ itself, whose other headers would hide Intel's and Huawei's own."""
    from npumat._ffi.library import include_folder

    return include_folder() / "rknn"


def _environment(args: argparse.Namespace, folder: Path) -> dict[str, str]:
    """For the compiler, the loader and npumat's own `rknpu` device."""
    from emu._dropin.build import LIBRARY, REDIRECT

    environment = dict(os.environ)
    environment |= {"NPUMAT_RKNN_LIBRARY": str(folder / LIBRARY), "NPUMAT_RKNN_CHIP": args.chip}
    if args.faults is not None:
        environment["NPUMAT_FAULTS"] = args.faults
    if args.trace:
        environment["NPUMAT_TRACE"] = "1"
    searched = {"LD_LIBRARY_PATH": folder, "LIBRARY_PATH": folder, "LD_AUDIT": folder / REDIRECT}
    for name, first in searched.items():
        # An `npumat emulate` around this one must not redirect to its own chip.
        others = environment.get(name, "").split(":")
        outer = [path for path in others if path and Path(path).name != REDIRECT]
        environment[name] = ":".join([str(first), *outer])
    for name in "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH":  # last, so that the user's headers win
        environment[name] = ":".join(filter(None, [environment.get(name), str(_header_folder())]))
    return environment


def _exec(command: Sequence[str], environment: dict[str, str]) -> int:
    """Replace this process with the program, so that exit status and signals are its own."""
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def _supervise(command: Sequence[str], environment: dict[str, str]) -> int:
    """As `_exec`, but success turns into 1 if any process of the run marked it as failed."""
    from emu._dropin.host import MARK_VARIABLE

    with tempfile.NamedTemporaryFile(prefix="npumat-emulate-") as mark:
        environment[MARK_VARIABLE] = mark.name
        child = subprocess.Popen(command, env=environment, close_fds=False)

        def forward(number: int, _frame: object) -> None:
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
                child.send_signal(number)

        for name in _FORWARDED:
            signal.signal(getattr(signal, name), forward)
        status, marked = child.wait(), bool(mark.read(1))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    if status == 0 and marked:
        print("npumat emulate: failed, because of the leaks or misuse above", file=sys.stderr)
        return 1
    return status


def _in_foreground() -> bool:
    """Whether we are the terminal's foreground job. If so, the program gets Ctrl-C directly."""
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
