"""Calls the user's functions with each log record."""

from collections.abc import Callable, Sequence

from ocd.errors import UserError
from ocd.training.metrics_log import LogRecord

Callback = Callable[[int, LogRecord], object]


class CallbackRunner:
    """Holds a callback's exception in `error`, so that training can save before raising it."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
            raise UserError(
                f"callbacks is {callbacks!r}, but must be a list of functions that take "
                "(step, metrics)."
            )
        self.callbacks = list(callbacks)
        self.error: BaseException | None = None

    def __call__(self, step: int, metrics: LogRecord) -> None:
        if self.error is not None:
            return
        try:
            for callback in self.callbacks:
                callback(step, dict(metrics))
        except (Exception, SystemExit) as error:
            self.error = error
