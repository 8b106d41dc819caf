"""The `warploom` command's entry point: every expected failure ends as one line on stderr."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator

from warploom.runtime.errors import WarploomError
from warploom.runtime.memory import needs_host_memory

_INTERRUPTED = 130


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finaliser."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, _thread.interrupt_main).start()  # Later, or it is lost in here too.
    else:
        sys.__unraisablehook__(lost)


@contextlib.contextmanager
def _naming_an_early_end() -> Iterator[None]:
    """typer takes any EOFError for Ctrl-D at a prompt of its own, and says only "Aborted."."""
    try:
        yield
    except EOFError as error:
        raise WarploomError(f"a file or a pipe ended too early: {error!r}") from error


def _run() -> None:
    # Here, so that Ctrl-C or a lack of memory while torch loads is handled too.
    from typer.main import get_command

    from warploom.cli import app

    command = get_command(app)
    command.invoke = _naming_an_early_end()(command.invoke)  # type: ignore[method-assign]
    command(prog_name="warploom")


def main() -> None:
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        with needs_host_memory("this command"):
            _run()
    except WarploomError as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except (KeyboardInterrupt, SystemExit) as error:
        # Once a command runs, typer turns Ctrl-C into a silent exit with this status.
        if isinstance(error, SystemExit) and error.code != _INTERRUPTED:
            raise
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()
