"""Turns SIGTERM and Ctrl-C into a stop that every host makes at the same step."""

import os
import signal
import threading
from typing import Any, Self

from ocd.runtime import distributed

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self._received_signal = 0
        self._reduced_signal: Any = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it receives signals
            self._previous_handlers = {
                signal_number: signal.signal(signal_number, self._handle_signal)
                for signal_number in SIGNALS
            }
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def request_stop(self) -> None:
        """Has the effect of SIGTERM."""
        self._received_signal = self._received_signal or signal.SIGTERM

    def get_agreed_signal(self) -> int:
        """Returns the signal that any process has received, or 0. Call it once per step.

        With several processes, it returns the result of the previous call's all-reduce.
        """
        previous_signal = self._reduced_signal
        self._reduced_signal = distributed.all_reduce_max(self._received_signal)
        return int(previous_signal if distributed.get_process_count() > 1 else self._reduced_signal)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if signal_number == self._received_signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._received_signal = signal_number
        os.write(2, b"\nSaving, then stopping. A second Ctrl-C stops without saving.\n")


def exit_on_signal(signal_number: int) -> None:
    """Raises the exception that gives the exit status of `signal_number`."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
