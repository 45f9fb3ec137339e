"""The search for `microbatches` and `remat`, against a mock compiler."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest

import ocd
from ocd import UserError
from ocd.training.memory import GIB
from ocd.training.step_settings import MemoryModel, StepSettings, choose_step_settings

RESIDENT_BYTES, GRADIENT_BYTES = 3 * GIB, GIB // 2
CODA_CONFIG = ocd.preset("coda_voc")


class MockDevice:
    """A step of `coda_voc` with 0.8 GiB of activations per image, and 0.2 GiB with `remat`."""

    def __init__(
        self, limit_gib, count=1, estimate_factor=0.7, compiler_refuses=False, scratch_gib=0
    ):
        self.scratch_bytes = scratch_gib * GIB  # working memory that no setting changes
        self.limit_bytes = limit_gib * GIB
        self.count = count
        self.estimate_factor = estimate_factor
        self.compiler_refuses = compiler_refuses
        self.compiled = []

    def count_activation_bytes(self, remat):
        return (0.2 if remat else 0.8) * GIB * 128 / self.count

    def count_working_bytes(self, remat, microbatches):
        gradient_bytes = GRADIENT_BYTES * (1 if microbatches == 1 else 2)
        return (
            self.scratch_bytes + gradient_bytes + self.count_activation_bytes(remat) / microbatches
        )

    def can_fit(self, settings):
        return RESIDENT_BYTES + self.count_working_bytes(*settings) <= self.limit_bytes

    def compile_step(self, settings):
        self.compiled.append(settings)
        if self.compiler_refuses and not self.can_fit(settings):  # as a TPU's does
            return None, math.inf
        return settings, self.count_working_bytes(*settings)

    def choose_settings(self, stored_settings=None, microbatches=0, remat=None):
        CODA_CONFIG.microbatches, CODA_CONFIG.remat = microbatches, remat
        memory = MemoryModel(
            self.limit_bytes,
            RESIDENT_BYTES,
            GRADIENT_BYTES,
            lambda remat: self.estimate_factor * self.count_activation_bytes(remat),
        )
        fitted = choose_step_settings(
            CODA_CONFIG, self.count, memory, self.compile_step, stored_settings
        )
        assert fitted.step == fitted.settings
        return fitted.settings


@hypothesis.given(st.floats(4.5, 150), st.sampled_from([1, 4, 32]), st.floats(0.2, 3))
def test_search_finds_fastest_setting_in_three_compilations(limit_gib, count, estimate_factor):
    device = MockDevice(limit_gib, count, estimate_factor)
    counts = [2**exponent for exponent in range(7) if 2**exponent * count <= 64]
    ordered = [(remat, microbatches) for remat in (False, True) for microbatches in counts]
    expected = next(filter(device.can_fit, ordered))
    actual = device.choose_settings()
    assert device.can_fit(actual) and len(device.compiled) <= 3
    if device.can_fit((False, counts[-1])) and limit_gib > 9:
        assert actual == expected


@hypothesis.given(st.floats(7.5, 12), st.floats(0.3, 1))
def test_search_fits_when_part_of_working_memory_is_constant(limit_gib, estimate_factor):
    device = MockDevice(limit_gib, estimate_factor=estimate_factor, scratch_gib=3)
    assert device.can_fit(device.choose_settings()) and len(device.compiled) <= 3


@pytest.mark.parametrize("limit_gib", [8, 15, 23, 76])
def test_search_fits_when_compiler_refuses(limit_gib):
    device = MockDevice(limit_gib, estimate_factor=0.5, compiler_refuses=True)
    settings = device.choose_settings()
    assert device.can_fit(settings) and not settings.remat and len(device.compiled) <= 3


def test_search_compiles_once_when_one_microbatch_fits():
    device = MockDevice(15, count=32)
    assert [device.choose_settings()] == device.compiled == [(False, 1)]


def test_search_uses_remat_when_accumulation_is_insufficient():
    assert MockDevice(4.5).choose_settings() == (True, 64)


@pytest.mark.parametrize(
    "explicit, expected",
    [
        ({"remat": True}, (True, 2)),
        ({"microbatches": 32}, (False, 32)),
        ({"microbatches": 2}, (True, 2)),
        ({"microbatches": 64, "remat": True}, (True, 64)),
    ],
)
def test_search_keeps_explicit_values(explicit, expected):
    assert MockDevice(23).choose_settings(StepSettings(False, 8), **explicit) == expected


@pytest.mark.parametrize(
    "limit_gib, count, expected", [(76, 1, (False, 8)), (15, 1, (False, 16)), (76, 32, (False, 1))]
)
def test_search_keeps_stored_settings_only_while_valid(limit_gib, count, expected):
    assert MockDevice(limit_gib, count).choose_settings(StepSettings(False, 8)) == expected


@pytest.mark.parametrize(
    "limit_gib, microbatches, message",
    [
        (23, 1, "With --config.microbatches=8 --config.remat=false it needs 16.80 GiB"),
        (4.5, 0, "With --config.microbatches=64 --config.remat=true"),
        (4.1, 1, "no microbatches or remat setting fits"),
        (2, 0, "no microbatches or remat setting fits"),
    ],
)
def test_search_error_gives_setting_that_fits(limit_gib, microbatches, message):
    with pytest.raises(UserError, match=message):
        MockDevice(limit_gib).choose_settings(microbatches=microbatches, remat=False)
