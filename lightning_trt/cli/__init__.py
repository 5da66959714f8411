"""The `lightning-trt` command: check a machine; build, inspect, time and serve exports."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from lightning_trt import progress
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import escape_unprintable

_SIGINT_EXIT_STATUS = 130  # The shell's convention: 128 plus the signal number.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    try:
        # Imported inside `try`, since the import is slow enough to be interrupted.
        from lightning_trt.cli.parsing import create_parser

        options = create_parser().parse_args(argv)
        with progress.use_style("none" if getattr(options, "json", False) else "bar"):
            return options.command(options)
    except KeyboardInterrupt:
        return _SIGINT_EXIT_STATUS
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        return 1
    except (LightningTRTError, OSError) as error:
        lines = map(escape_unprintable, str(error).splitlines())
        print("lightning-trt: error:", *lines, file=sys.stderr)
        return 1
