"""Runs a function in a child process, so that a driver's crash or hang does not stop this one."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NamedTuple

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from npumat._cli.child import serve; serve(*sys.argv[2:])"
)
_LOG_CHARACTERS = 2000


class Outcome(NamedTuple):
    #: What the function returned, as one item, or what it yielded until it ended.
    values: list[Any]
    #: None, or such as "crashed with SIGSEGV", "gave no answer in 10 s" or "raised KeyError: 1".
    failure: str | None
    #: The end of what the child printed.
    log: str


def call(function: Callable[..., Any], *arguments: Any, timeout: float) -> Outcome:
    """Call a module-level function with JSON arguments and a JSON result.

    It may be a generator; then `timeout` applies to each item.
    """
    target = [function.__module__, function.__name__, json.dumps(arguments)]
    command = [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path))), *target]
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        )
        try:
            values, failure = _collect(child, min(timeout, threading.TIMEOUT_MAX))
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck inside the kernel
                child.wait(1)
        log.seek(0)
        return Outcome(values, failure, log.read().decode(errors="replace")[-_LOG_CHARACTERS:])


def _collect(child: subprocess.Popen[bytes], timeout: float) -> tuple[list[Any], str | None]:
    messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(child.stdout, messages), daemon=True).start()
    values: list[Any] = []
    try:
        while (message := messages.get(timeout=timeout)) is not None:
            if "value" not in message:
                with suppress(subprocess.TimeoutExpired):  # let it free the device
                    child.wait(min(timeout, 2))
                return values, message["failure"]
            values.append(message["value"])
        return values, _describe_exit(child.wait(timeout))
    except (queue.Empty, subprocess.TimeoutExpired):
        return values, f"gave no answer in {timeout:g} s"


def _read(pipe: IO[bytes], messages: queue.SimpleQueue[dict[str, Any] | None]) -> None:
    with pipe:
        for line in pipe:
            with suppress(ValueError):  # printed before `serve` took the pipe, or cut short
                if line.startswith(b'{"'):
                    messages.put(json.loads(line))
    messages.put(None)


def _describe_exit(status: int) -> str:
    if -status in signal.Signals.__members__.values():
        return f"crashed with {signal.Signals(-status).name}"
    return f"exited with status {status}"


def serve(module: str, name: str, arguments: str) -> None:
    """The child's side. Vendor libraries print, so the answers get the pipe to themselves."""
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)
        failure = None
        try:
            result = getattr(import_module(module), name)(*json.loads(arguments))
            for value in result if isinstance(result, Iterator) else [result]:
                print(json.dumps({"value": value}), file=pipe, flush=True)
        except Exception as error:
            failure = f"raised {type(error).__name__}: {error}"
        print(json.dumps({"failure": failure}), file=pipe, flush=True)
