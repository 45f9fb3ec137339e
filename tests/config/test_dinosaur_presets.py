"""The DINOSAUR presets, against configs/experiment/projects/bridging/dinosaur in the authors'
repository, amazon-science/object-centric-learning-framework, at commit 75d664d.
"""

import pytest

import ocd
from ocd.training.optimizer import make_learning_rate_schedule

MLP_2048 = {"name": "mlp_decoder", "width": 2048, "depth": 3}
MLP_1024 = MLP_2048 | {"width": 1024}
TRANSFORMER = {"name": "transformer_decoder", "depth": 4, "mlp_ratio": 4}
PUBLISHED = {  # the ViT, steps, slots, slot size, flips, and the decoder
    "coco": ("base_patch16", 500_000, 7, 256, True, TRANSFORMER | {"heads": 8}),
    "coco:mlp": ("base_patch16", 500_000, 7, 256, True, MLP_2048),
    "voc": ("base_patch16", 300_000, 6, 256, True, TRANSFORMER | {"heads": 4}),
    "movi_c": ("small_patch8", 500_000, 11, 128, False, MLP_1024),
    "movi_e": ("small_patch8", 500_000, 24, 128, False, MLP_1024),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_dinosaur_preset_matches_authors_config(name):
    vit, steps, slot_count, slot_size, flip, decoder = PUBLISHED[name]
    config = ocd.preset(f"dinosaur_{name}")
    slots = config.slots
    assert (config.backbone.source, config.data.size) == (f"timm/vit_{vit}_224.dino", 224)
    assert (config.steps, config.batch_size, config.data.flip) == (steps, 8 * 8, flip)
    assert (slots.count, slots.size, slots.hidden) == (slot_count, slot_size, 4 * slot_size)
    assert (slots.iterations, slots.epsilon, slots.start) == (3, 1e-8, "gaussian")
    assert {key: config.denoiser[key] for key in decoder} == decoder
    optimizer = config.optimizer
    assert (optimizer.name, optimizer.weight_decay, optimizer.clip) == ("adamw", 0, 1)
    assert (optimizer.b1, optimizer.b2) == (0.9, 0.999)


@pytest.mark.parametrize("group", ["slots", "denoiser"])
def test_dinosaur_learning_rate_halves_every_100000_steps_after_warmup(group):
    optimizer = ocd.preset("dinosaur_coco").optimizer
    schedule = make_learning_rate_schedule(optimizer, optimizer.learning_rate[group])
    for step in (5_000, 10_000, 110_000, 500_000):
        expected = 4e-4 * min(step / 10_000, 0.5 ** ((step - 10_000) / 100_000), 1)
        assert schedule(step) == pytest.approx(expected, rel=1e-4)
