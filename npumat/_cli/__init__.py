"""The `npumat` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import npumat

COMMANDS = ("probe", "selftest", "bench", "emulate")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="npumat", description=npumat.__doc__)
    parser.add_argument("--version", action="version", version=f"npumat {npumat.__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    # Only the chosen command is imported; help needs them all.
    for name in [name for name in COMMANDS if arguments[:1] == [name]] or COMMANDS:
        module = import_module(f"npumat._cli.{name}")
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.configure(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `npumat probe | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (npumat.Error, ValueError, OSError) as error:
        print(f"npumat {args.subcommand}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
