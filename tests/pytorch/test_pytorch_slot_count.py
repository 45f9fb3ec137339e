import pytest
import torch
from support import compute_relative_error, make_image, make_tiny_config, write_run

import ocd
import ocd.pytorch
from ocd import UserError
from ocd.pytorch.slot_attention import SlotAttention


@pytest.mark.parametrize("start, count", [("learned", 2), ("learned", 12), ("clusters", 12)])
@torch.no_grad()
def test_pytorch_encode_returns_one_slot_for_each_row_of_noise(tmp_path, start, count):
    config = make_tiny_config()
    config.slots.start = start
    model = ocd.load(write_run(config, tmp_path / "run"))
    model.export(tmp_path / "export")
    exported, image = ocd.pytorch.load(tmp_path / "export", denoiser=False), make_image(0)
    noise = torch.tensor(model._loader.encoder.sample_shared_noise(0, count).tolist())

    slots, masks = exported.encode(exported.preprocess(image), noise)

    expected = model.encode(image, slots=count)
    assert slots.shape[1] == count
    assert compute_relative_error(slots[0].numpy(), expected.slots) < 1e-4
    assert compute_relative_error(masks[0].numpy(), expected.attention) < 1e-4


@pytest.mark.parametrize("shape", [(3, 8), (1, 3, 9), (5, 3, 8), (1, 0, 8)])
def test_pytorch_slot_attention_rejects_noise_of_the_wrong_shape(shape):
    module = SlotAttention(8, 3, 8, 8, 8, 1, "learned", False, 1e-6)
    with pytest.raises(UserError, match="noise has the shape"):
        module(torch.zeros(2, 8, 4, 4), torch.zeros(shape))
