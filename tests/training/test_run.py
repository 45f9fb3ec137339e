import jax
import numpy as np
import pytest
from support import make_coda_demo_config, make_tiny_config, read_metrics

import ocd
from ocd.checkpoints.run_directory import read_config
from ocd.training import memory
from ocd.training.inputs import find_builders
from ocd.training.trainer import prepare_run


def test_dry_run_step_neither_copies_nor_changes_state(tmp_path):
    config = make_tiny_config()
    run = prepare_run(config, tmp_path, find_builders(config))
    expected = jax.tree.map(lambda array: np.array(array.copy()), run.state)
    arrays = jax.tree.leaves((run.state.trainable, run.state.opt_state))
    record = run.dry_run_step(1)
    assert all(array.is_deleted() for array in arrays)  # donated, so no copy was made
    jax.tree.map(np.testing.assert_array_equal, run.state, expected)
    assert record["loss"] == run.train_step(1, *run.iterate_batches(0, 1))["loss"]


@pytest.mark.slow
def test_train_chooses_microbatches_and_keeps_them_on_resume(tmp_path, monkeypatch):
    config = make_coda_demo_config()
    config.update(batch_size=64, steps=1, eval_every=0, microbatches=0)
    config.contrastive.start = 0
    config.denoiser.update(width=64, patch=1)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "get_device_memory_bytes", lambda: 40e6)
        ocd.train(config, tmp_path)
    chosen = read_config(tmp_path)
    assert chosen.microbatches > 1 and chosen.remat is False and config.microbatches == 0
    config.steps = 2
    ocd.train(config, tmp_path)
    assert read_config(tmp_path).microbatches == chosen.microbatches
    assert read_metrics(tmp_path)[-1]["step"] == 2
