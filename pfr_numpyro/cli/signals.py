"""A scheduler's SIGTERM as an exception, so that the chains save their states on the way out."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


class Terminated(BaseException):
    """The process was told to stop."""


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: object) -> NoReturn:
        # A second signal must not break into the saving that the first one started.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Terminated

    def signal_again(lost: Any) -> None:
        """Python discards an exception raised in a finaliser or a garbage collector's callback."""
        if lost.exc_type is not Terminated:
            return previous_hook(lost)
        signal.signal(signal.SIGTERM, stop)
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()

    previous_handler, previous_hook = signal.signal(signal.SIGTERM, stop), sys.unraisablehook
    sys.unraisablehook = signal_again
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
