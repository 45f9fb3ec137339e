"""A component that breaks its contract is refused with its name and the shapes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from my_lab import BroadcastDecoder, SoftKMeans
from support import make_tiny_config

import ocd
from ocd.config.built_in import DECODERS
from ocd.config.components import import_component
from ocd.config.loading import apply_override
from ocd.config.validation import check_config
from ocd.method.pretrained import load_components


class ChannelsFirstBackbone(nn.Module):
    def __call__(self, images):
        return images.transpose(0, 3, 1, 2)


class TokenBackbone(nn.Module):
    def __call__(self, images):
        return images.reshape(len(images), -1, 3)


class BatchNormBackbone(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.BatchNorm(use_running_average=False)(images)


class DropoutBackbone(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dropout(0.1, deterministic=False)(images)


class FlatteningDecoder(BroadcastDecoder):
    @nn.compact
    def __call__(self, slots):
        return super().__call__(nn.Dense(8)(slots.reshape(len(slots), 1, -1)))


class UnrelatedSlotAttention(ocd.SlotAttention):
    def __call__(self, features, noise):
        return noise, jnp.ones((*noise.shape[:2], *features.shape[1:3]))


class FailingBackbone(nn.Module):
    def __call__(self, images):
        raise ZeroDivisionError("in the user's code")


class WrongWeightsBackbone(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(4, use_bias=False)(images)

    def load_pretrained_params(self):
        return {"Dense_0": {"kernel": jnp.zeros((4, 3))}}


class SlotsLast(SoftKMeans):
    @nn.compact
    def __call__(self, features, noise):
        slots, attention = super().__call__(features, noise)
        return slots, attention.transpose(0, 2, 3, 1)


class SlotsOnly(nn.Module):
    def __call__(self, features, noise):
        return noise


class MasklessDecoder(BroadcastDecoder):
    @nn.compact
    def __call__(self, slots):
        return super().__call__(slots).prediction


class GrayDecoder(nn.Module):
    conditioning = "reconstruction"

    def __call__(self, slots):
        return jnp.zeros((len(slots), 16, 16, 1))


class MisdeclaredDecoder(GrayDecoder):
    conditioning = "slots"


def compute_unreduced_loss(outputs):
    return outputs.slots.mean(axis=(1, 2))


def load_method(**overrides):
    config = make_tiny_config()
    config.denoiser.unconditional = False
    for key, text in overrides.items():
        apply_override(config, key.replace("__", "."), text)
    check_config(config)
    return load_components(config).method


@pytest.mark.parametrize(
    "key, name, fragments",
    [
        ("backbone", "ChannelsFirstBackbone", ["(2, n, n, c)", "(2, 3, 16, 16)"]),
        ("backbone", "TokenBackbone", ["(2, y, x, c)", "(2, 256, 3)"]),
        ("backbone", "BatchNormBackbone", ["batch_stats"]),
        ("backbone", "WrongWeightsBackbone", ["Dense_0/kernel", "(4, 3)", "(3, 4)"]),
        ("backbone", "load_method", ["flax.linen.Module"]),
        ("backbone", "DropoutBackbone", ["random key"]),
        ("denoiser", "FlatteningDecoder", ["any number of slots"]),
        ("backbone", "Missing", ["has no 'Missing'"]),
        ("slots", "SlotsLast", ["attention of shape (2, 3, 16, 16)", "(2, 16, 16, 3)"]),
        ("slots", "SlotsOnly", ["(slots, attention)", "(2, 3, 8)"]),
        ("denoiser", "GrayDecoder", ["(2, 16, 16, 3)", "(2, 16, 16, 1)"]),
        ("denoiser", "MasklessDecoder", ["masks of shape (2, 3, 16, 16)", "returns None"]),
        ("denoiser", "MisdeclaredDecoder", ["(noisy, t, slots, present)"]),
        ("denoiser", "SlotsOnly", ["conditioning=''", "'reconstruction' for (slots)"]),
        ("losses__mine", "compute_unreduced_loss", ["a scalar", "shape (2,)"]),
    ],
)
def test_load_components_names_broken_component_and_shapes(key, name, fragments):
    with pytest.raises(ocd.UserError) as raised:
        load_method(**{f"{key}__name": f"{__name__}:{name}"})
    for fragment in [f"{__name__}:{name}", *fragments]:
        assert fragment in str(raised.value)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"backbone__name": "no_such_lab:Net"}, "no module 'no_such_lab'"),
        ({"backbone__name": "my_lab:PatchBackbone"}, r"needs \['width'\] in backbone.kwargs"),
        ({"backbone__kwargs__depth": "2"}, r"backbone.kwargs has \['depth'\]"),
        ({"losses__norm__name": "my_lab:compute_norm_loss"}, "losses.norm.kwargs.*'power'"),
        ({"losses__denoising__name": "my_lab:compute_norm_loss"}, "built-in term's key"),
        ({"losses__norm__weight": "2"}, "losses.norm is .* must have the form"),
    ],
)
def test_load_components_names_invalid_config_value(overrides, message):
    with pytest.raises(ocd.UserError, match=message):
        load_method(**overrides)


def test_load_components_propagates_exception_in_component():
    with pytest.raises(ZeroDivisionError):
        load_method(backbone__name=f"{__name__}:FailingBackbone")


def test_k_means_init_names_missing_parameter():
    method = load_method(slots__name=f"{__name__}:UnrelatedSlotAttention")
    with pytest.raises(ocd.UserError, match="iteration/query.*slots.init=random"):
        jax.eval_shape(method.init, jax.random.key(0))


def test_preset_rejects_entry_of_inherited_dictionary():
    with pytest.raises(ocd.UserError, match="inherits slots.kwargs"):
        ocd.preset("finetune", {"slots.kwargs.width": 2})


def test_import_component_propagates_missing_dependency(tmp_path, monkeypatch):
    (tmp_path / "needs_more.py").write_text("import no_such_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="no_such_dependency"):
        import_component("backbone.name", "needs_more:Net")


@pytest.mark.parametrize("name", sorted(DECODERS.keys() - {"stable_diffusion"}))
def test_built_in_decoder_meets_contract_when_named_by_import_path(name):
    method = load_method(denoiser__name=DECODERS[name], denoiser__heads="1")
    assert type(method.denoiser).__name__ == DECODERS[name].partition(":")[2]
