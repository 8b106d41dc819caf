"""The `warploom` command's entry point: every expected failure ends as one line on stderr."""

import _thread
import sys
import threading

from warploom.runtime.errors import WarploomError

_INTERRUPTED = 130


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finaliser, and the kernel compiler runs many."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, _thread.interrupt_main).start()  # Later, or it is lost in here too.
    else:
        sys.__unraisablehook__(lost)


def main() -> None:
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        from warploom.cli import app  # Here, so that Ctrl-C while torch loads is handled too.

        app(prog_name="warploom")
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
