"""The space of the diffusion process: pixels, a frozen backbone's features, or VAE latents."""

from dataclasses import dataclass

from jaxtyping import Array, Float, UInt8

from ocd.diffusion.objectives import Latents
from ocd.method.encoder import Batch, Features, normalize_pixels
from ocd.models.layers import apply_params
from ocd.models.vae import Vae
from ocd.weights.names import Params


@dataclass(frozen=True, eq=False)
class LatentSpace:
    kind: str
    shape: tuple[int, int, int]
    vae: Vae | None = None

    def compute_moments(
        self, frozen: Params, images: UInt8[Array, "b H W 3"]
    ) -> Float[Array, "b h w 2*c"]:
        """Returns the VAE posterior's moments. They are cached, so each step samples anew."""
        assert self.vae
        return apply_params(self.vae, frozen["vae"], normalize_pixels(images), method="encode")

    def sample_latents(
        self, frozen: Params, batch: Batch, features: Features, noise: Latents
    ) -> Latents:
        if self.vae:
            moments = batch.get("moments")
            if moments is None:
                moments = self.compute_moments(frozen, batch["image"])
            return self.vae.sample_posterior(moments, noise)
        if self.kind == "pixels":
            return normalize_pixels(batch["image"])
        return features[..., : self.shape[-1]]

    def encode_images(self, frozen: Params, images: UInt8[Array, "b H W 3"]) -> Latents:
        """Returns the most likely latents. Like `decode_latents`, for pixels and the VAE only."""
        if not self.vae:
            return normalize_pixels(images)
        return self.vae.scale * self.compute_moments(frozen, images)[..., : self.vae.channels]

    def decode_latents(self, frozen: Params, latents: Latents) -> Float[Array, "b H W 3"]:
        """Returns images on the scale of [-1, 1], without clipping."""
        return (
            apply_params(self.vae, frozen["vae"], latents, method="decode") if self.vae else latents
        )
