"""One training step of the CODA authors' code, stage by stage, through the trainer's own loss."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import compute_relative_error

from ocd.config.loading import load_preset
from ocd.diffusion.samplers import compute_coefficients_for_timesteps, compute_spaced_timesteps
from ocd.inference.sampling import SamplerInputs, generate_batch
from ocd.method.pretrained import load_components
from ocd.method.random_inputs import RandomInputs
from ocd.weights import slot_attention
from ocd.weights.names import convert_from_torch, convert_to_torch, make_identity_name_table

BATCH_ORDER = [0, 2, 1, 3]  # the reference pairs image i with i + 2, and ocd pairs adjacent images
WEIGHTS_FILENAME = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def step(reference):
    return {k: v[BATCH_ORDER] if v.shape[:1] == (4,) else v for k, v in reference.items()}


@pytest.fixture(scope="module")
def setup(shared, step):
    directory = shared / "reference/coda"
    config = load_preset("coda_voc")[1]
    config.update(base=str(directory / "base"), remat=False)
    config.data.size = 128
    config.backbone.update(source="facebook/dinov2-small", size=112, storage="float32")
    config.slots.update(count=4, size=32, hidden=40)
    components = load_components(config)
    method = components.method

    shapes = jax.eval_shape(method.init, jax.random.key(0), components.finetuned)
    tables = {
        "slots": slot_attention.make_name_table(method.encoder.slot_attention.start),
        "denoiser": make_identity_name_table(shapes["denoiser"]),
    }
    encoder_tensors = load_file(directory / "checkpoint/encoder" / WEIGHTS_FILENAME)
    del encoder_tensors["null_embedding"], encoder_tensors["slot_attn.pos.pe"]
    tensors = {
        "slots": {name.removeprefix("slot_attn."): x for name, x in encoder_tensors.items()},
        "denoiser": load_file(directory / "checkpoint/unet" / WEIGHTS_FILENAME),
    }
    trainable = {g: convert_from_torch(tables[g], tensors[g], shapes[g], g) for g in shapes}
    names = ("slot_noise", "timesteps", "noise", "vae_noise", "dropped", "swapped")
    random_inputs = RandomInputs(*(step[name] for name in names))
    return (
        method,
        tables,
        (trainable, components.pretrained, {"image": step["images"]}, random_inputs),
    )


@pytest.fixture(scope="module")
def stages(setup):
    method, _, arguments = setup

    def compute_stages(trainable, frozen, batch, random_inputs):
        features, encoded, clean = method.compute_slots_and_latents(
            trainable, frozen, batch, random_inputs
        )
        moments = method.space.compute_moments(frozen, batch["image"])
        positive, negative = method.run_denoising_passes(
            trainable, frozen, clean, encoded.slots, random_inputs, contrast=True
        )
        return {
            "features": features,
            "slots": encoded.slots,
            "attention": encoded.attention.reshape(4, 4, 64).transpose(0, 2, 1),
            "registers": frozen["registers"][0],
            "vae_mean": moments[..., :4],
            "vae_logvar": moments[..., 4:],
            "noisy_latents": positive.noisy,
            "prediction": positive.denoised.prediction,
            "error": positive.error,
            "prediction_negative": negative.denoised.prediction,
            "error_negative": negative.error,
        }

    return jax.jit(compute_stages)(*arguments)


def test_intermediate_values_match_reference(stages, step):
    assert step["dropped"].any() and not step["dropped"].all()
    assert set(step) - set(stages) == {
        *("images", "slot_noise", "timesteps", "noise", "vae_noise", "dropped", "swapped"),
        *("loss", "sample_start", "sample"),
    }
    for name, actual in stages.items():
        print(f"{name}: {compute_relative_error(actual, step[name]):.2g}")
        assert compute_relative_error(actual, step[name]) < (3e-4 if "vae" in name else 1e-4), name


def test_loss_and_gradients_match_reference(shared, setup, step):
    method, tables, arguments = setup
    (loss, metrics), grads = jax.jit(jax.value_and_grad(method.compute_loss, has_aux=True))(
        *arguments
    )
    assert compute_relative_error(loss, step["loss"]) < 1e-4
    deltas = (step["error"] - step["error_negative"])[~step["dropped"]]
    assert metrics["delta"] == pytest.approx(deltas.sum() / 4 / 0.9, abs=1e-6)

    expected = load_file(shared / "reference/coda/gradients.safetensors")
    actual = {
        prefix + name: value
        for group, prefix in [("slots", "encoder.slot_attn."), ("denoiser", "unet.")]
        for name, value in convert_to_torch(tables[group], grads[group]).items()
    }
    assert actual.keys() == expected.keys() and len(actual) == 95
    assert np.abs(actual.pop("encoder.slot_attn.norm_slots.bias")).max() < 1e-9  # zero by symmetry
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in actual}
    print(
        f"loss: {compute_relative_error(loss, step['loss']):.2g}, "
        f"gradients: {max(errors.values()):.2g}"
    )
    assert not [name for name, error in errors.items() if not error < 1e-4]


def test_sampling_matches_reference(setup, step):
    method, _, (trainable, frozen, *_) = setup
    initial_latents, per_slot = step["sample_start"], np.zeros((4, 4), np.float32)
    request = SamplerInputs(
        slots=step["slots"],
        present=per_slot == 0,
        emphasis=per_slot,
        masks=np.ones((4, 4, *initial_latents.shape[1:3]), np.float32),
        initial_noise=initial_latents,
        key=np.zeros((4, 2), np.uint32),
        original=initial_latents,
        inpainting_mask=np.zeros_like(initial_latents[..., :1], bool),
    )
    t = compute_spaced_timesteps(
        1000, 5, method.scheduler_options
    )  # the reference starts at t = 801
    coefficients = compute_coefficients_for_timesteps(
        "ddim", method.alphas_cumprod, t, method.scheduler_options
    )
    error = compute_relative_error(
        jax.jit(generate_batch, static_argnums=(0, 6))(
            method, trainable, frozen, request, coefficients, 2.0, True
        ),
        step["sample"],
    )
    print(f"sample: {error:.2g}")
    assert error < 1e-4
