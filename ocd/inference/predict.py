"""The evaluator's predict functions, sharded over the mesh."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Key

from ocd.diffusion.objectives import Latents
from ocd.inference.dataset_predictions import Predict
from ocd.inference.encoding import encode_batch
from ocd.method.encoder import Batch, Encoder
from ocd.method.losses.contrastive import swap_pairs
from ocd.method.method import Method, Params
from ocd.method.random_inputs import RandomInputs, disable_dropout
from ocd.models.k_means_init import append_position
from ocd.runtime.rng import make_named_key
from ocd.runtime.sharding import jit_data_parallel

BATCH_SIZE_PER_DEVICE = 8
NOISE_LEVELS = (np.arange(4) + 0.5) / 4  # as quantiles of the training distribution of t

Outputs = dict[str, Array]


def make_predict(
    model: Encoder | Method,
    mesh: Mesh,
    slot_count: int | None = None,
    features: bool = False,
    runs_alone: bool = False,
) -> Callable[[tuple[Params, Params], int], Predict]:
    """Returns a function from sharded parameters and a seed to a `Predict`, compiled only once.

    An `Encoder` outputs slots and masks. A `Method` adds its denoiser's outputs. `slot_count`
    overrides an encoder's. `features` adds the backbone's features, and points to cluster.
    `runs_alone` is `jit`'s.
    """
    predict = (
        partial(_predict_slots, model, slot_count)
        if isinstance(model, Encoder)
        else partial(_predict_with_denoiser, model)
    )

    def predict_batch(params: tuple[Params, Params], inputs: tuple[Array, Batch, Array]) -> Outputs:
        seeds, batch, indices = inputs
        trainable, frozen = params
        outputs = predict(make_named_key(seeds[0], "evaluate"), trainable, frozen, batch, indices)
        if features:
            outputs["points"] = append_position(outputs["features"])
        else:
            del outputs["features"]
        return outputs

    compiled = jit_data_parallel(predict_batch, mesh, runs_alone)

    def bind_params(params: tuple[Params, Params], seed: int) -> Predict:
        return lambda batch, indices: compiled(
            params, (np.full(len(indices), seed, np.uint32), batch, indices)
        )

    return bind_params


def _predict_slots(
    encoder: Encoder,
    slot_count: int | None,
    key: Key[Array, ""],
    trainable: Params,
    frozen: Params,
    batch: Batch,
    indices: Int[Array, " b"],
) -> Outputs:
    return encode_batch(
        encoder, trainable, frozen, batch, encoder.sample_slot_noise(key, indices, slot_count)
    )


def _predict_with_denoiser(
    method: Method,
    key: Key[Array, ""],
    trainable: Params,
    frozen: Params,
    batch: Batch,
    indices: Int[Array, " b"],
) -> Outputs:
    random_inputs = disable_dropout(
        method.sample_random_inputs(key, indices),
        slot_noise=method.encoder.sample_slot_noise(key, indices),
    )
    features, encoded, clean = method.compute_slots_and_latents(
        trainable, frozen, batch, random_inputs
    )
    arguments = method, trainable, frozen, clean, encoded.slots, random_inputs
    outputs = vars(encoded) | {"features": features} | _compute_decoder_masks(*arguments)
    if method.decoder_traits.returns_cross_attention:
        return outputs | _compute_cross_attention_outputs(*arguments)
    decode = partial(method.run_decoder, trainable, frozen, clean)
    return outputs | {
        "error": decode(encoded.slots, random_inputs).error,
        "error_other_slots": decode(swap_pairs(encoded.slots), random_inputs).error,
    }


def _compute_decoder_masks(
    method: Method,
    trainable: Params,
    frozen: Params,
    clean: Latents,
    slots: Float[Array, "b k d"],
    random_inputs: RandomInputs,
) -> Outputs:
    if not method.returns_masks:
        return {}
    mask_inputs = replace(random_inputs, t=jnp.full_like(random_inputs.t, method.mask_t))
    masks = method.run_decoder(trainable, frozen, clean, slots, mask_inputs).denoised.masks
    assert masks is not None
    return {"generated": masks}


def _compute_cross_attention_outputs(
    method: Method,
    trainable: Params,
    frozen: Params,
    clean: Latents,
    slots: Float[Array, "b k d"],
    random_inputs: RandomInputs,
) -> Outputs:
    """Returns means over `NOISE_LEVELS`. `cross_attention` has each slot, then summed registers."""
    batch_size, slot_count, _ = slots.shape
    latent_size = clean.shape[1]

    def denoise_at_timestep(
        setting: tuple[Array, Array],
    ) -> tuple[Array, Float[Array, "b layer h w k+1"]]:
        t, is_swapped = setting
        timestep_inputs = replace(random_inputs, t=jnp.full_like(random_inputs.t, t))
        conditioning = jnp.where(is_swapped, swap_pairs(slots), slots)
        result = method.run_denoiser(trainable, frozen, clean, conditioning, timestep_inputs)
        layers = [
            jnp.concatenate(
                [weights[..., :slot_count], weights[..., slot_count:].sum(-1, keepdims=True)],
                axis=-1,
            )
            for weights in result.denoised.cross_attention
        ]
        shape = (batch_size, latent_size, latent_size, slot_count + 1)
        return result.error, jnp.stack([jax.image.resize(m, shape, "nearest") for m in layers], 1)

    # One loop serves the own and the other slots, so that the denoiser is compiled once.
    levels = np.searchsorted(method.t_probabilities.cumsum(), NOISE_LEVELS)
    errors, level_weights = jax.lax.map(
        denoise_at_timestep, (levels.repeat(2), np.tile([0, 1], len(levels)))
    )
    weights = level_weights[::2, ..., : slot_count + method.as_registers].mean(axis=0)
    return {
        "cross_attention": jnp.moveaxis(weights, -1, 2),
        "error": errors[::2].mean(axis=0),
        "error_other_slots": errors[1::2].mean(axis=0),
    }
