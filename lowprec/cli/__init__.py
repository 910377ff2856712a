"""The `lowprec` command."""

import argparse
import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from lowprec.cli import compare, convert, info, inspect, terminal, verify
from lowprec.core.version import __version__

__all__ = ["main"]

_COMMANDS = {
    "compare": compare,
    "convert": convert,
    "verify": verify,
    "inspect": inspect,
    "info": info,
}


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
    terminal.open_closed_streams()
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tensor names may be in any script.
    try:
        with _termination_as_interrupt():
            report = arguments.command.run(arguments)
        for warning in report.get("warnings", ()):
            terminal.remark("warning", warning)
        _show(report, terminal.show_json if arguments.json else arguments.command.show)
    except KeyboardInterrupt:
        terminal.remark("error", "interrupted")
        return 130
    except BrokenPipeError:  # As under `| head`.
        return 141
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        terminal.remark("error", _explain(error))
        return 1
    if failures := report.get("failures"):
        terminal.remark("error", "; ".join(failures))
    return 1 if failures else 0


def _show(report: terminal.Report, show: Callable[[terminal.Report], None]) -> None:
    try:
        show(report)
        sys.stdout.flush()
    except OSError:
        terminal.discard(sys.stdout)
        raise


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that partial output is removed then too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in numbers
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
