"""The `lowprec` command."""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from lowprec.cli import compare, convert, info, inspect, terminal
from lowprec.version import __version__

__all__ = ["main"]

_COMMANDS = {"compare": compare, "convert": convert, "inspect": inspect, "info": info}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.remark("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lowprec", description="Compare low-precision formats on a model, and convert it."
    )
    parser.add_argument("--version", action="version", version=f"lowprec {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "--device",
            default="auto",
            help="cpu, cuda or cuda:N (default: auto, the GPU when there is one)",
        )
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.set_defaults(command=module)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tensor names may be in any script.
    try:
        with _termination_as_interrupt():
            report = arguments.command.run(arguments)
        for warning in report.get("warnings", ()):
            terminal.remark("warning", warning)
        (terminal.show_json if arguments.json else arguments.command.show)(report)
        sys.stdout.flush()
    except KeyboardInterrupt:
        terminal.remark("error", "interrupted")
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        terminal.remark("error", _explain(error))
        return 1
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that a job that its scheduler ends removes its partial output too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
