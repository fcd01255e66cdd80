"""Clean termination of a command on SIGINT or SIGTERM, at any point of its execution."""

import signal
import sys
import threading

import click

_INTERRUPTED_KEY = "edgeexit.interrupted"
_RETRY_DELAY_S = 0.01


def install_interrupt_handlers(context: click.Context) -> None:
    """Raise `KeyboardInterrupt` on either signal, to clean up temporary files and subprocesses."""
    previous_hook = sys.unraisablehook

    def handle_signal(*_: object) -> None:
        context.meta[_INTERRUPTED_KEY] = True
        raise KeyboardInterrupt

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            # Python ignores an exception in a finalizer, so send the signal again.
            threading.Timer(_RETRY_DELAY_S, signal.raise_signal, [signal.SIGTERM]).start()
        elif not was_interrupted(context):
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    signal.signal(signal.SIGTERM, handle_signal)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A background job ignores SIGINT.
        signal.signal(signal.SIGINT, handle_signal)


def was_interrupted(context: click.Context) -> bool:
    """Return whether a signal was received.

    Any later exception is then its effect: zipfile and torch raise other errors as they unwind.
    """
    return _INTERRUPTED_KEY in context.meta
