"""When an experiment saves a checkpoint: periodically, at its end, and on SIGINT or SIGTERM."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxpg.experiments.workers import max_across_processes
from jaxpg.storage import directories
from jaxpg.storage.record import Record


@contextmanager
def save_periodically(
    directory: Path, record: Record, interval_seconds: float
) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each round, which saves `record` to the locked `directory`.

    It saves if `interval_seconds` have passed since the last save, or if SIGINT or SIGTERM has
    arrived, which then takes effect. Unsaved rounds are saved when the context exits normally.
    """
    last_save_time, has_unsaved_rounds = time.monotonic(), False

    def save_checkpoint() -> None:
        nonlocal last_save_time, has_unsaved_rounds
        directories.write_record(directory, record)
        max_across_processes(0)  # A barrier: all processes wait for the one that writes.
        last_save_time, has_unsaved_rounds = time.monotonic(), False

    def save_if_due() -> None:
        nonlocal has_unsaved_rounds
        has_unsaved_rounds = True
        elapsed_seconds, signal_number = max_across_processes(
            time.monotonic() - last_save_time, max(pending_signals, default=0)
        )
        if signal_number or elapsed_seconds >= interval_seconds:
            save_checkpoint()
        if signal_number:
            pending_signals[:] = [int(signal_number)]  # Another process may have received it.
            raise KeyboardInterrupt

    with _defer_signals() as pending_signals:
        yield save_if_due
        if has_unsaved_rounds:
            save_checkpoint()


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yield a list that receives the first SIGINT or SIGTERM, and raise that signal on exit.

    A second signal takes effect immediately.
    """
    pending_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    original_handlers = {
        number: signal.getsignal(number) or signal.SIG_DFL for number in signal_numbers
    }

    def restore_handlers() -> None:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, _: Any) -> None:
        pending_signals.append(number)
        restore_handlers()

    for number, handler in original_handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, record_signal)
    try:
        yield pending_signals
    finally:
        restore_handlers()
        if pending_signals:
            signal.raise_signal(pending_signals[0])
