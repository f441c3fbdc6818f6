"""The console script's entry point, which exits without the interpreter's teardown."""

import atexit
import os
import sys

from . import main


def launch() -> int:
    exit_status = 1  # Stays if the command raises.

    @atexit.register  # It is registered first, so it runs last.
    def skip_teardown() -> None:
        """Exit now. Freeing the framework takes two seconds, and Triton reports leaked objects."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)

    try:
        exit_status = main()
    except SystemExit as system_exit:  # Raised by argparse.
        exit_status = system_exit.code if isinstance(system_exit.code, int) else 1
        raise
    return exit_status
