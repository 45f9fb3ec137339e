"""A method is a backbone, a slot module, a latent space, a decoder and an objective.

These are pure functions of parameters and arrays. Besides the encoder's groups, `trainable` may
have `denoiser`, `unconditional` and `registers`, and `frozen` may have `denoiser`, `registers` and
`vae`. `registers` holds the unconditional tokens, which accompany the slots with `as_registers`.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int, Key

from ocd.diffusion.objectives import Latents, add_noise, compute_denoising_error, compute_target
from ocd.diffusion.samplers import SchedulerOptions
from ocd.method.components import DecoderTraits
from ocd.method.encoder import Batch, Encoder, Features, init_params
from ocd.method.latent_space import LatentSpace
from ocd.method.losses.contrastive import Contrastive, make_hard_negatives
from ocd.method.losses.objective import LossTerm, ModelOutputs, sum_terms
from ocd.method.random_inputs import RandomInputs, disable_dropout
from ocd.method.step_metrics import Metrics, compute_step_metrics
from ocd.models.denoisers.context import PREFIX, Context, make_context
from ocd.models.denoisers.output import DenoiserOutput, to_denoiser_output
from ocd.models.layers import apply_params, apply_variables
from ocd.models.slot_attention import Slots, init_xavier_uniform
from ocd.weights.names import Params

BATCH_KEY_INDEX = 2**31 - 1  # folded into the key for per-batch values; never an example's index


@flax.struct.dataclass
class DecoderPass:
    noisy: Latents | None  # None for a decoder that is not a denoiser
    target: Latents
    denoised: DenoiserOutput
    prefix: Params  # activations that another pass on the same noisy latents can reuse

    @property
    def error(self) -> Float[Array, " b"]:
        return compute_denoising_error(self.denoised.prediction, self.target)


@dataclass(frozen=True, eq=False)
class Method:
    encoder: Encoder
    space: LatentSpace
    denoiser: nn.Module  # the decoder, also where it is not a denoiser
    decoder_traits: DecoderTraits
    attention_implementation: str
    loss_terms: dict[str, LossTerm]
    as_registers: bool  # whether the unconditional tokens are attended to alongside the slots
    slots_replace_registers: bool  # whether each slot then replaces one of those tokens
    learned_tokens: int  # number of learned unconditional tokens; 0 for the empty prompt's
    dropout: float  # the probability of conditioning dropout
    contrastive: Contrastive
    prediction: str  # the prediction type: noise, clean or v
    alphas_cumprod: Float[np.ndarray, " t"]
    t_probabilities: Float[np.ndarray, " t"]
    mask_t: int
    scheduler_options: SchedulerOptions

    @property
    def returns_masks(self) -> bool:
        return self.decoder_traits.returns_masks

    @property
    def has_unconditional_denoiser(self) -> bool:
        """Whether a second denoiser is trained without slots."""
        return "unconditional" in self.loss_terms

    def init(self, key: Key[Array, ""], finetuned: Params | None = None) -> Params:
        """Returns the initial trainable parameters, with a pretrained denoiser's `finetuned`."""
        *_, denoiser_key, registers_key = jax.random.split(key, 4)  # the encoder uses the first two
        trainable = self.encoder.init(key)
        inputs = self.make_decoder_inputs(1)
        if self.learned_tokens:
            shape = (1, self.learned_tokens, self.encoder.out_size)
            trainable["registers"] = init_xavier_uniform(registers_key, shape)
        if not self.decoder_traits.is_pretrained:
            trainable["denoiser"] = init_params(self.denoiser, denoiser_key, *inputs)
        if self.has_unconditional_denoiser:
            trainable["unconditional"] = init_params(
                self.denoiser,
                jax.random.fold_in(denoiser_key, 1),
                *inputs[:2],
                *make_empty_slots(1),
            )
        return trainable | ({"denoiser": finetuned} if finetuned else {})

    def make_decoder_inputs(
        self, batch_size: int, slot_count: int | None = None
    ) -> tuple[Any, ...]:
        """Returns placeholders for the decoder's arguments."""
        latents = jnp.zeros((batch_size, *self.space.shape))
        t = jnp.zeros(batch_size, int)
        slots = jnp.zeros(
            (batch_size, slot_count or self.encoder.slot_count, self.encoder.out_size)
        )
        present = jnp.ones(slots.shape[:2], bool)
        return {
            "slots": (latents, t, slots, present),
            "context": (latents, t, Context(slots, present)),
            "reconstruction": (slots,),
            "autoregressive": (slots, latents),
        }[self.decoder_traits.conditioning]

    def sample_random_inputs(
        self, key: Key[Array, ""], batch_indices: Int[Array, " b"]
    ) -> RandomInputs:
        """Samples random inputs. Each example's values depend only on `key` and its index."""
        t_cdf = jnp.asarray(self.t_probabilities.cumsum()[:-1], jnp.float32)
        column = jax.random.randint(
            jax.random.fold_in(key, BATCH_KEY_INDEX), (), 0, self.contrastive.one_in
        )

        def sample_example(
            batch_index: Int[Array, ""], slot_noise: Float[Array, "k s"]
        ) -> RandomInputs:
            # The first subkey is that of `Encoder.sample_slot_noise`.
            keys = jax.random.split(jax.random.fold_in(key, batch_index), 6)
            _, t_key, noise_key, vae_key, dropout_key, swap_key = keys
            return RandomInputs(
                slot_noise=slot_noise,
                t=(t_cdf <= jax.random.uniform(t_key)).sum(),
                noise=jax.random.normal(noise_key, self.space.shape),
                vae_noise=jax.random.normal(vae_key, self.space.shape),
                dropped=jax.random.bernoulli(dropout_key, self.dropout),
                swapped=jax.random.bernoulli(swap_key, self.contrastive.swap, (len(slot_noise),)),
                column=column,
            )

        # Paired images share their slot noise, so that slots of equal index tend to correspond.
        noise_indices = (
            batch_indices - batch_indices % 2 if self.contrastive.weight else batch_indices
        )
        return jax.vmap(sample_example)(
            batch_indices, self.encoder.sample_slot_noise(key, noise_indices)
        )

    def compute_slots_and_latents(
        self, trainable: Params, frozen: Params, batch: Batch, random_inputs: RandomInputs
    ) -> tuple[Features, Slots, Latents]:
        """Returns the backbone's features, the slots, and the decoder's clean latents."""
        features = self.encoder.compute_features(trainable, frozen, batch)
        encoded = self.encoder.compute_slots(trainable, features, random_inputs.slot_noise)
        clean = self.space.sample_latents(frozen, batch, features, random_inputs.vae_noise)
        return features, encoded, clean

    def prepare_conditioning(
        self,
        trainable: Params,
        frozen: Params,
        slots: Float[Array, "b k d"],
        present: Bool[Array, "b k"],
    ) -> tuple[Params, tuple[Array | Context, ...]]:
        """Returns the denoiser's parameters, and its arguments after the noisy latents and t."""
        frozen_params, trainable_params = (
            flatten_dict(tree.get("denoiser", {})) for tree in (frozen, trainable)
        )
        params = unflatten_dict(frozen_params | trainable_params)
        if not self.decoder_traits.uses_context:
            return params, (slots, present)
        unconditional = (trainable if self.learned_tokens else frozen)["registers"]
        return params, (
            make_context(
                slots, present, unconditional, self.as_registers, self.slots_replace_registers
            ),
        )

    def run_denoiser(
        self,
        trainable: Params,
        frozen: Params,
        clean: Latents,
        slots: Float[Array, "b k d"],
        random_inputs: RandomInputs,
        prefix: Params | None = None,
    ) -> DecoderPass:
        """Adds noise to `clean` and runs the denoiser on it, conditioned on `slots`."""
        alpha_cumprod = jnp.asarray(self.alphas_cumprod, jnp.float32)[random_inputs.t]
        noisy = add_noise(clean, random_inputs.noise, alpha_cumprod)
        present = jnp.broadcast_to(~random_inputs.dropped[:, None], slots.shape[:2])
        params, conditioning = self.prepare_conditioning(trainable, frozen, slots, present)
        variables = {"params": params, **(prefix or {})}
        denoised, mutated_variables = apply_variables(
            self.denoiser, variables, noisy, random_inputs.t, *conditioning, mutable=[PREFIX]
        )
        target = compute_target(self.prediction, clean, random_inputs.noise, alpha_cumprod)
        return DecoderPass(noisy, target, to_denoiser_output(denoised), dict(mutated_variables))

    def reconstruct_latents(
        self, trainable: Params, slots: Float[Array, "b k d"], target: Latents | None = None
    ) -> DenoiserOutput:
        """Runs a decoder that is not a denoiser. Only an autoregressive one reads `target`."""
        inputs = (slots, target) if self.decoder_traits.needs_target else (slots,)
        return to_denoiser_output(apply_params(self.denoiser, trainable["denoiser"], *inputs))

    def run_decoder(
        self,
        trainable: Params,
        frozen: Params,
        clean: Latents,
        slots: Float[Array, "b k d"],
        random_inputs: RandomInputs,
        prefix: Params | None = None,
    ) -> DecoderPass:
        if self.decoder_traits.is_denoiser:
            return self.run_denoiser(trainable, frozen, clean, slots, random_inputs, prefix)
        return DecoderPass(None, clean, self.reconstruct_latents(trainable, slots, clean), {})

    def predict_unconditional(
        self, trainable: Params, noisy: Latents, t: Int[Array, " b"]
    ) -> Latents:
        params = trainable["unconditional"]
        output = apply_params(self.denoiser, params, noisy, t, *make_empty_slots(len(noisy)))
        return to_denoiser_output(output).prediction

    def run_denoising_passes(
        self,
        trainable: Params,
        frozen: Params,
        clean: Latents,
        slots: Float[Array, "b k d"],
        random_inputs: RandomInputs,
        contrast: bool,
    ) -> tuple[DecoderPass, DecoderPass | None]:
        """Returns the passes of CODA's equations 1 and 2. The second is None without `contrast`."""
        positive = self.run_decoder(trainable, frozen, clean, slots, random_inputs)
        if not contrast:
            return positive, None
        if self.contrastive.stop_gradient:
            denoiser = jax.lax.stop_gradient(trainable.get("denoiser", {}))
            trainable = trainable | {"denoiser": denoiser}
        negatives = make_hard_negatives(slots, random_inputs.swapped)
        inputs = clean, negatives, disable_dropout(random_inputs), positive.prefix
        return positive, self.run_decoder(
            trainable, frozen, *self.contrastive.subsample_batch(inputs, random_inputs.column)
        )

    def compute_outputs(
        self,
        trainable: Params,
        frozen: Params,
        batch: Batch,
        random_inputs: RandomInputs,
        contrast: bool,
    ) -> ModelOutputs:
        """Runs the forward pass, and returns all that the loss terms read."""
        features, encoded, clean = self.compute_slots_and_latents(
            trainable, frozen, batch, random_inputs
        )
        decoder_slots = encoded.slots
        slot_inputs = None
        if "distillation" in self.loss_terms:
            # The decoder's loss trains only the decoder, and distillation trains `embed_features`.
            decoder_slots = jax.lax.stop_gradient(decoder_slots)
            slot_inputs = apply_params(
                self.encoder.slot_attention, trainable["slots"], features, method="embed_features"
            )
        positive, negative = self.run_denoising_passes(
            trainable, frozen, clean, decoder_slots, random_inputs, contrast
        )
        unconditional = None
        if self.has_unconditional_denoiser:
            assert positive.noisy is not None
            unconditional = self.predict_unconditional(trainable, positive.noisy, random_inputs.t)
        return ModelOutputs(
            features=features,
            slots=encoded.slots,
            attention=encoded.attention,
            prediction=positive.denoised.prediction,
            target=positive.target,
            masks=positive.denoised.masks,
            negative_error=None if negative is None else negative.error,
            unconditional_prediction=unconditional,
            slot_inputs=slot_inputs,
        )

    def compute_loss(
        self,
        trainable: Params,
        frozen: Params,
        batch: Batch,
        random_inputs: RandomInputs,
        contrast: bool = True,
    ) -> tuple[Float[Array, ""], Metrics]:
        """Returns the objective (for CODA, equation 3) and the metrics, as means over the batch.

        `contrast` is False until the contrastive term starts.
        """
        contrast = contrast and self.contrastive.weight > 0
        outputs = self.compute_outputs(trainable, frozen, batch, random_inputs, contrast)
        values = {
            key: term.compute_value(outputs)
            for key, term in self.loss_terms.items()
            if contrast or key != "contrastive"
        }
        metrics = compute_step_metrics(
            self.loss_terms, values, outputs, random_inputs, self.contrastive, self.dropout
        )
        return sum_terms(self.loss_terms, values), metrics


def make_empty_slots(batch_size: int) -> tuple[Float[Array, "b 1 1"], Bool[Array, "b 1"]]:
    """Returns the unconditional denoiser's `slots` and `present`."""
    return jnp.zeros((batch_size, 1, 1)), jnp.ones((batch_size, 1), bool)
