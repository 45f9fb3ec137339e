"""Chooses the fastest `microbatches` and `remat` with which the training step fits in memory."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ml_collections import ConfigDict

from ocd.config.batching import list_microbatch_counts
from ocd.errors import UserError
from ocd.training.memory import GIB

MAX_COMPILATIONS = 3
LAST_ATTEMPT_MARGIN = 1.25  # a factor on predicted activations, while no setting is known to fit
REFUSED_STEP_FACTOR = (
    2  # a step that the compiler refuses is assumed to need this much of the limit
)

log = logging.getLogger(__name__)


class StepSettings(NamedTuple):
    """Sorts from fastest to slowest: accumulation adds no arithmetic, and `remat` does."""

    remat: bool
    microbatches: int

    def format_flags(self) -> str:
        remat = str(self.remat).lower()
        return f"--config.microbatches={self.microbatches} --config.remat={remat}"


@dataclass(frozen=True)
class MemoryModel:
    """The bytes on each device. A step's working memory is its gradients and its activations."""

    limit_bytes: float
    resident_bytes: int  # between steps: weights, optimizer state and a batch
    gradient_bytes: int
    estimate_activation_bytes: Callable[[bool], float]  # from `remat`, with one microbatch


@dataclass(frozen=True)
class FittedStep[T]:
    step: T
    settings: StepSettings
    peak_bytes: float


def choose_step_settings[T](
    config: ConfigDict,
    device_count: int,
    memory: MemoryModel,
    compile_step: Callable[[StepSettings], tuple[T, float]],
    stored_settings: StepSettings | None = None,
) -> FittedStep[T]:
    """Returns the fastest step that it finds to fit, in at most `MAX_COMPILATIONS` compilations.

    Args:
        config: `microbatches` is chosen if it is 0, and `remat` if it is None.
        device_count: The number of devices over which the batch is split.
        memory: The limit, and the estimates for the first attempt.
        compile_step: Returns a step and its working bytes, which are infinite if the compiler
            ran out of memory.
        stored_settings: Those of the run that is resumed. They are kept if `config` and
            `device_count` allow them, and they fit.

    Raises:
        UserError: If no setting that `config` allows fits. The message gives one that does.
    """
    valid_settings = [
        StepSettings(remat, microbatches)
        for remat in (False, True)
        for microbatches in list_microbatch_counts(config, device_count)
    ]
    candidates = [
        settings
        for settings in valid_settings
        if config.microbatches in (0, settings.microbatches)
        and config.remat in (None, settings.remat)
    ]
    search = _Search(memory, compile_step)
    if stored_settings and stored_settings in candidates:
        search.try_settings(stored_settings)
    elif len(candidates) == 1:
        search.try_settings(candidates[0])
    if fitted := search.fastest or search.find_fastest(candidates):
        return fitted

    summary = f"Out of memory: the step needs more than each device's usable {search.limit_text}"
    if fitted := search.find_fastest(valid_settings):
        raise UserError(
            f"{summary}. With {fitted.settings.format_flags()} it needs "
            f"{fitted.peak_bytes / GIB:.2f} GiB, and the gradient is the same."
        )
    if memory.resident_bytes < memory.limit_bytes and search.is_possible(valid_settings[-1]):
        raise UserError(
            f"{summary} with each setting that was tried. The setting that needs the least is "
            f"{valid_settings[-1].format_flags()}."
        )
    raise UserError(
        f"{summary}, and no microbatches or remat setting fits. Weights, optimizer state and the "
        f"batch take {memory.resident_bytes / GIB:.2f} GiB. Try --config.precision=bfloat16, a "
        "larger fsdp, a smaller data.size or batch_size, or a larger device."
    )


class _Search[T]:
    """Compiles the fastest setting that is predicted to fit, and corrects the prediction."""

    def __init__(
        self, memory: MemoryModel, compile_step: Callable[[StepSettings], tuple[T, float]]
    ) -> None:
        self._memory = memory
        self._compile_step = compile_step
        self._available_bytes = memory.limit_bytes - memory.resident_bytes
        self._activation_bytes: dict[bool, float] = {}  # by `remat`, with one microbatch
        self._scratch_bytes = 0.0
        self._last_measured: StepSettings | None = None
        self._failures: list[StepSettings] = []
        self._compilation_count = 0
        self.fastest: FittedStep[T] | None = None
        self.limit_text = f"{memory.limit_bytes / GIB:.1f} GiB"

    def find_fastest(self, candidates: list[StepSettings]) -> FittedStep[T] | None:
        while self._compilation_count < MAX_COMPILATIONS and self._available_bytes > 0:
            remaining = list(filter(self.is_possible, candidates))
            must_fit = self._compilation_count == MAX_COMPILATIONS - 1 and not self.fastest
            margin = LAST_ATTEMPT_MARGIN if must_fit else 1
            predicted_to_fit = (
                settings
                for settings in remaining
                if self._predict_working_bytes(settings, margin) <= self._available_bytes
                # No compilation could correct an estimate for another `remat` than the last.
                and not (must_fit and settings.remat != self._failures[-1].remat)
            )
            fallback = remaining[-1] if remaining and not self.fastest else None
            if not (settings := next(predicted_to_fit, fallback)):
                break
            self.try_settings(settings)
        return self.fastest

    def is_possible(self, settings: StepSettings) -> bool:
        """Returns whether `settings` would be faster, and needs less memory than each failure."""
        return (not self.fastest or settings < self.fastest.settings) and all(
            settings.remat > failure.remat or settings.microbatches > failure.microbatches
            for failure in self._failures
        )

    def try_settings(self, settings: StepSettings) -> None:
        self._compilation_count += 1
        step, working_bytes = self._compile_step(settings)
        peak_bytes = self._memory.resident_bytes + working_bytes
        if working_bytes <= self._available_bytes:
            self.fastest = FittedStep(step, settings, peak_bytes)
        else:
            self._failures.append(settings)
            log.info(
                "Memory: the step exceeds %s with %s", self.limit_text, settings.format_flags()
            )
        if working_bytes == math.inf:
            working_bytes = REFUSED_STEP_FACTOR * self._available_bytes
        else:
            self._update_scratch_bytes(settings, working_bytes)
        activation_bytes = max(working_bytes - self._count_constant_bytes(settings), 0)
        self._activation_bytes[settings.remat] = activation_bytes * settings.microbatches

    def _update_scratch_bytes(self, settings: StepSettings, working_bytes: float) -> None:
        """Solves two measurements for the bytes that do not shrink with the microbatch."""
        previous, self._last_measured = self._last_measured, settings
        if previous and previous.remat == settings.remat:
            excess_bytes = working_bytes - self._predict_working_bytes(settings, 1)
            fraction = 1 - previous.microbatches / settings.microbatches
            self._scratch_bytes = max(self._scratch_bytes + excess_bytes / fraction, 0)

    def _predict_working_bytes(self, settings: StepSettings, margin: float) -> float:
        remat = settings.remat
        if remat not in self._activation_bytes:
            self._activation_bytes[remat] = self._memory.estimate_activation_bytes(remat)
        activation_bytes = margin * self._activation_bytes[remat] / settings.microbatches
        return self._count_constant_bytes(settings) + activation_bytes

    def _count_constant_bytes(self, settings: StepSettings) -> float:
        """Counts scratch, the gradients' sum and, with accumulation, one microbatch's gradient."""
        return self._scratch_bytes + self._memory.gradient_bytes * min(settings.microbatches, 2)
