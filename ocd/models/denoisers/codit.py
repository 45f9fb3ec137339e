"""CODiT's post-decoder compositional denoising network (section 3.4 of the paper)."""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange, repeat
from jaxtyping import Array, Bool, Float, Int

from ocd.models.denoisers import dit
from ocd.models.denoisers.output import DenoiserOutput, mix_predictions
from ocd.models.layers import Linear


class CompositionalDiT(dit.DiT):
    """One DiT denoises the same latents once per slot, and its own masks mix the results."""

    conditioning = "slots"
    returns_masks = True
    has_pytorch_port = True

    @nn.compact
    def __call__(
        self,
        noisy: Float[Array, "b h w c"],
        t: Int[Array, " b"],
        slots: Float[Array, "b k s"],
        present: Bool[Array, "b k"] | None = None,
    ) -> DenoiserOutput:
        batch_size, height, _, channels = noisy.shape
        patch = self.patch
        grid_height = height // patch

        x, time = self.embed_inputs(noisy, t)
        x = repeat(x, "b n d -> (b k) n d", k=slots.shape[1])
        condition = time[:, None] + Linear(self.width, self.dtype, name="slot_embedding")(slots)
        condition = rearrange(condition, "b k d -> (b k) d")

        for index in range(self.depth):
            x, _ = self.make_block(index)(x, condition)
        x = dit.FinalLayer(patch**2 * (channels + 1), self.dtype, name="final")(x, condition)

        x = rearrange(x, "(b k) n (c p) -> b k n c p", b=batch_size, p=patch**2).astype(jnp.float32)
        slot_predictions, mask_logits = x[..., :-1, :], x[..., -1:, :]
        masks, prediction = mix_predictions(slot_predictions, mask_logits, present)
        return DenoiserOutput(
            rearrange(prediction, "b (h w) c (y x) -> b (h y) (w x) c", h=grid_height, y=patch),
            rearrange(masks, "b k (h w) 1 (y x) -> b k (h y) (w x)", h=grid_height, y=patch),
            rearrange(
                slot_predictions, "b k (h w) c (y x) -> b k (h y) (w x) c", h=grid_height, y=patch
            ),
        )
