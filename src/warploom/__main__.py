"""The `warploom` command's entry point: every expected failure ends as one line on stderr."""

import sys

from warploom.runtime.errors import WarploomError


def main() -> None:
    try:
        from warploom.cli import app  # Here, so that Ctrl-C while torch loads is handled too.

        app(prog_name="warploom")
    except WarploomError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
