"""A complete sampling run, from noise to pixels, as one function to compile."""

from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from ocd.diffusion import guidance as guide
from ocd.diffusion.objectives import Latents, add_noise
from ocd.diffusion.samplers import SamplerCoefficients, run_sampler
from ocd.method.components import replace_fields
from ocd.method.method import Method, Params
from ocd.models.denoisers.context import PREFIX, PROJECTED
from ocd.models.denoisers.output import DenoiserOutput, to_denoiser_output
from ocd.models.layers import apply_variables

Denoise = Callable[[Latents, Int[Array, " b"]], DenoiserOutput]


@flax.struct.dataclass
class SamplerInputs:
    """The sampler's inputs. All are traced arrays, so that no edit causes a recompilation."""

    slots: Float[Array, "b k d"]
    present: Bool[Array, "b k"]
    emphasis: Float[Array, "b k"]
    masks: Float[Array, "b k h w"]  # where to emphasise, if the denoiser generates no masks
    initial_noise: Latents
    key: UInt32[Array, "b 2"]  # for DDPM's noise
    original: Latents
    inpainting_mask: Bool[Array, "b h w 1"]  # where the original stays


def generate_batch(
    method: Method,
    trainable: Params,
    frozen: Params,
    inputs: SamplerInputs,
    coefficients: SamplerCoefficients,
    guidance: float,
    guided: bool,
) -> Float[Array, "b H W 3"]:
    """Returns the decoded images. The unconditional pass runs only if `guided`."""
    slots = inputs.slots
    present = inputs.present
    batch_size = len(slots)
    doubled = guided and method.decoder_traits.uses_context  # both passes are then one denoiser's
    if doubled:
        slots = jnp.concatenate([slots, slots])
        present = jnp.concatenate([present, jnp.zeros_like(present)])
    denoiser = _condition_denoiser(method, trainable, frozen, slots, present)

    def predict_with_guidance(noisy: Latents, step: Int[Array, ""]) -> Latents:
        t = jnp.full(batch_size, step)
        if not guided:
            return denoiser(noisy, t).prediction
        if doubled:
            both = denoiser(noisy, t).prediction
            conditional, unconditional = both[:batch_size], both[batch_size:]
            parts, masks = conditional[:, None], inputs.masks
        else:
            denoised = denoiser(noisy, t)
            unconditional = method.predict_unconditional(trainable, noisy, t)
            conditional = denoised.prediction
            parts, masks = conditional[:, None], inputs.masks
            if denoised.slot_predictions is not None and denoised.masks is not None:
                parts, masks = denoised.slot_predictions, denoised.masks
        emphasis = guide.compute_spatial_guidance(parts, masks, unconditional, inputs.emphasis)
        return guide.apply_classifier_free_guidance(conditional, unconditional, guidance) + emphasis

    def sample_step_noise(t: Int[Array, ""]) -> Latents:
        def sample_image_noise(key: Key[Array, ""]) -> Array:
            return jax.random.normal(jax.random.fold_in(key, t), method.space.shape)

        return jax.vmap(sample_image_noise)(jax.random.wrap_key_data(inputs.key))

    def apply_inpainting(noisy: Latents, alpha_cumprod: Float[Array, " b"]) -> Latents:
        return jnp.where(
            inputs.inpainting_mask,
            add_noise(inputs.original, inputs.initial_noise, alpha_cumprod),
            noisy,
        )

    clip = method.scheduler_options.clip_sample
    latents = run_sampler(
        predict_with_guidance,
        method.prediction,
        clip,
        coefficients,
        inputs.initial_noise,
        sample_step_noise,
        apply_inpainting,
    )
    return method.space.decode_latents(
        frozen, jnp.where(inputs.inpainting_mask, inputs.original, latents)
    )


def reconstruct_batch(
    method: Method, trainable: Params, frozen: Params, inputs: SamplerInputs
) -> Float[Array, "b H W 3"]:
    """Returns the images of a decoder that is not a denoiser. Every slot must be present."""
    latents = method.reconstruct_latents(trainable, inputs.slots).prediction
    return method.space.decode_latents(
        frozen, jnp.where(inputs.inpainting_mask, inputs.original, latents)
    )


def _condition_denoiser(
    method: Method,
    trainable: Params,
    frozen: Params,
    slots: Float[Array, "b k d"],
    present: Bool[Array, "b k"],
) -> Denoise:
    """Returns the denoiser, with its context's keys and values computed before the loop.

    If `slots` has twice the latents' batch size, both halves are applied to the same latents, and
    share the layers that precede the first cross-attention.
    """
    params, conditioning = method.prepare_conditioning(trainable, frozen, slots, present)
    network = replace_fields(method.denoiser, remat=False)

    def compute_variables(collections: list[str], noisy: Latents, t: Array) -> Params:
        """Only these variables are read, so XLA removes the rest of the pass."""
        inputs = jax.tree.map(lambda x: x[: len(noisy)], conditioning)
        variables = {"params": params}
        return apply_variables(network, variables, noisy, t, *inputs, mutable=collections)[1]

    projected: Params = {}
    if method.decoder_traits.uses_context:
        dummy_inputs = jnp.zeros((len(slots), *method.space.shape)), jnp.zeros(len(slots), int)
        projected = dict(compute_variables([PROJECTED, PREFIX], *dummy_inputs))
    has_prefix = bool(projected.pop(PREFIX, None))

    def run_denoiser(noisy: Latents, t: Int[Array, " b"]) -> DenoiserOutput:
        prefix: Params = {}
        if len(noisy) < len(slots):
            prefix = compute_variables([PREFIX], noisy, t) if has_prefix else {}
            noisy, t, prefix = jax.tree.map(lambda x: jnp.concatenate([x, x]), (noisy, t, prefix))
        variables = {"params": params, **projected, **prefix}
        return to_denoiser_output(apply_variables(network, variables, noisy, t, *conditioning))

    return run_denoiser
