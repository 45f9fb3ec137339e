from types import SimpleNamespace

import pytest

from ocd.training import metric_accumulator


@pytest.mark.parametrize("seconds_per_step, expected_fetch_count", [(0.01, 1), (30, 49)])
def test_accumulator_waits_only_for_long_queue(monkeypatch, seconds_per_step, expected_fetch_count):
    fetched = []
    mock_clock = SimpleNamespace(monotonic=lambda: len(fetched) * seconds_per_step)
    monkeypatch.setattr(metric_accumulator, "time", mock_clock)
    monkeypatch.setattr(
        metric_accumulator, "to_log_record", lambda metrics: fetched.append(metrics) or metrics
    )
    accumulator = metric_accumulator.MetricAccumulator(0, [])
    for step in range(50):
        accumulator.add_metrics({"loss": step, "skipped_steps": 0})
    assert len(fetched) == expected_fetch_count
    assert accumulator.pop_record(batch_size=1)["loss"] == 24.5
