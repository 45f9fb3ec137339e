"""Converts scenes to the compiled sampler's inputs, and its outputs to images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched, cycle, groupby
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from PIL import Image, ImageFilter

from ocd.config.validation import (
    CHOICES,
    MAX_GUIDANCE,
    MAX_SEED,
    check_guidance,
    check_integer,
    check_range,
    require_condition,
)
from ocd.data.images import to_image
from ocd.diffusion.samplers import SamplerCoefficients, compute_sampler_coefficients
from ocd.inference.inputs import ImageLike, to_image_sequence
from ocd.inference.sampling import SamplerInputs, generate_batch, reconstruct_batch
from ocd.masks.resize import upsample_masks
from ocd.method.components import can_generate_images
from ocd.method.latent_space import LatentSpace
from ocd.method.method import Method, Params
from ocd.runtime.jit import jit
from ocd.runtime.padding import take_padded_batch
from ocd.runtime.rng import make_named_key
from ocd.runtime.sharding import (
    bind_mesh,
    gather_to_host,
    get_data_sharding,
    get_replicated_sharding,
    put_on_devices,
)
from ocd.scene import Scene

ACCELERATOR_BATCH_SIZE = 8  # a CPU gains nothing from a batch size above 1
TOKEN_BLOCK = 32  # cross-attention pads the slots to a multiple of this, which costs it little


@dataclass(frozen=True)
class SamplingOptions:
    sampler: str
    steps: int
    guidance: float


@dataclass(frozen=True)
class GenerationRequest:
    scene: Scene  # of one image
    seed: int
    keep: Image.Image | None = None  # the original, to be kept outside the scene's edits


def resolve_sampling_options(
    config: ConfigDict, **overrides: str | float | None
) -> SamplingOptions:
    """Returns `config.sampling` with `overrides`, validated before any weights are loaded."""
    require_condition(
        config.latent != "features",
        "This model decodes a backbone's features, so it finds masks but cannot generate images. "
        "Train one with latent=pixels or latent=vae, such as demo or a coda_ or codit_ preset.",
    )
    require_condition(
        can_generate_images(config),
        f"{config.denoiser.name} reads its own target, so it cannot generate images.",
    )
    unknown = ", ".join(overrides.keys() - config.sampling.keys())
    require_condition(
        not unknown, f"There is no option {unknown}. Sampling takes sampler, steps, guidance."
    )
    options = SamplingOptions(
        **{**config.sampling, **{k: v for k, v in overrides.items() if v is not None}}
    )
    samplers = CHOICES["sampling.sampler"]
    require_condition(
        options.sampler in samplers,
        f"There is no sampler '{options.sampler}'. Choose one of: {', '.join(samplers)}.",
    )
    check_integer("steps", options.steps, 1, config.diffusion.steps)
    check_range("guidance", options.guidance, 0, MAX_GUIDANCE)
    check_guidance(config, options.guidance != 1)
    return options


def build_generation_requests(
    config: ConfigDict,
    scenes: Sequence[Scene],
    seed: int | Sequence[int],
    keep: ImageLike | Sequence[ImageLike] | None,
) -> list[GenerationRequest]:
    """Validates the arguments of `Model.generate`, and broadcasts `seed` and `keep` to `scenes`."""
    check_guidance(config, any(scene.emphasis.any() for scene in scenes))
    seeds = np.ravel(seed).tolist()
    require_condition(
        not isinstance(keep, bool), "`keep` takes the original image, as in keep=path."
    )
    originals: list[Any] = [None] if keep is None else list(map(to_image, to_image_sequence(keep)))
    require_condition(
        {len(seeds), len(originals)} <= {1, len(scenes)},
        f"Give one seed and one image to keep, or one for each of the {len(scenes)} scenes.",
    )
    sizes = {scene.size for scene in scenes} | {image.size[::-1] for image in originals if image}
    require_condition(
        len(sizes) == 1,
        "The scenes, and any images to keep, must have one size. Generate them one at a time.",
    )
    return list(map(GenerationRequest, scenes, cycle(seeds), cycle(originals)))


@dataclass(frozen=True)
class Generator:
    method: Method
    trainable: Params
    frozen: Params
    sampling: SamplingOptions
    mesh: Mesh  # which the parameters are on
    batch_size: int | None = None

    def generate_images(
        self, requests: Iterable[GenerationRequest], slots: int | None = None
    ) -> Iterator[Image.Image]:
        """Yields images in order, in constant memory. Pads to `slots`, by default as trained."""
        method, sampling = self.method, self.sampling
        coefficients = compute_sampler_coefficients(
            sampling.sampler, method.alphas_cumprod, sampling.steps, method.scheduler_options
        )
        slots = slots or method.encoder.slot_count
        batch_size = 0
        device_count = self.mesh.size
        max_batch_size = self.batch_size or get_default_batch_size() * device_count
        for chunk in self._split_into_batches(requests, max_batch_size):
            batch_size = batch_size or (
                max_batch_size if len(chunk) > device_count else device_count
            )
            for request, pixels in zip(
                chunk,
                self._generate_padded_batch(chunk, batch_size, slots, coefficients),
                strict=False,
            ):
                yield _postprocess_image(request, pixels)

    def generate_slot_images(self, scene: Scene, seed: int) -> Iterator[Image.Image]:
        arrays = scene.slots, scene.attention, scene.state
        single_slot_scenes = (
            Scene(*arrays, scene.size, present) for present in np.eye(len(scene.slots)) > 0
        )
        return self.generate_images(
            (GenerationRequest(single, seed) for single in single_slot_scenes), slots=1
        )

    def _split_into_batches(
        self, requests: Iterable[GenerationRequest], batch_size: int
    ) -> Iterator[tuple[GenerationRequest, ...]]:
        """Only a denoiser can ignore padding, so another decoder's batch has one slot count."""
        is_denoiser = self.method.decoder_traits.is_denoiser
        for _, group in groupby(requests, lambda r: is_denoiser or r.scene.present.sum()):
            yield from batched(group, batch_size)

    def _generate_padded_batch(
        self,
        requests: Sequence[GenerationRequest],
        batch_size: int,
        slots: int,
        coefficients: SamplerCoefficients,
    ) -> Float[np.ndarray, "b H W 3"]:
        traits = self.method.decoder_traits
        present_count = max(request.scene.present.sum() for request in requests)
        slots = max(slots, present_count) if traits.is_denoiser else present_count
        require_condition(
            slots > 0, "The scene has no slots left, and this decoder needs at least one."
        )
        if traits.uses_context:
            slots += -slots % TOKEN_BLOCK
        unbatched_inputs = [self._build_sampler_inputs(request, slots) for request in requests]
        inputs = jax.tree.map(
            lambda *parts: take_padded_batch(np.stack(parts), batch_size), *unbatched_inputs
        )
        guidance = float(self.sampling.guidance)
        guided = guidance != 1 or bool(inputs.emphasis.any())
        inputs = put_on_devices(inputs, get_data_sharding(self.mesh))
        params = self.trainable, self.frozen
        images = gather_to_host(
            _compile_sampler(self.method, self.mesh, guided)(
                *params, inputs, coefficients, guidance
            )
        )
        require_condition(
            bool(np.isfinite(images).all()),
            f"Sampling produced NaN or Inf (guidance={guidance:g}). Lower the guidance or the "
            "emphasis, or check that training did not diverge.",
        )
        return images

    def _build_sampler_inputs(self, request: GenerationRequest, slots: int) -> SamplerInputs:
        """Returns the unbatched inputs of `request`, with the present slots first."""
        scene = request.scene
        space = self.method.space
        size = self.method.encoder.image_size
        require_condition(
            scene.slots.shape[-1] == self.method.encoder.out_size,
            "This scene is another model's. Encode the image with this one.",
        )
        check_integer("seed", request.seed, 0, MAX_SEED)

        def pad_slots(values: np.ndarray) -> np.ndarray:
            kept = values[scene.present]
            return np.pad(kept, [(0, slots - len(kept))] + [(0, 0)] * (kept.ndim - 1))

        original = np.zeros(space.shape, np.float32)
        inpainting_mask = np.zeros(space.shape[:2], bool)
        if request.keep:
            pixels = np.asarray(request.keep.resize((size, size), Image.Resampling.BILINEAR))
            original = _encode_latents(space, self.frozen, pixels[None])[0]
            inpainting_mask = np.asarray(_render_edit_mask(scene, space.shape[:2])) == 0
        inputs: dict[str, Any] = {
            "slots": pad_slots(scene.slots.astype(np.float32)),
            "present": pad_slots(scene.present),
            "emphasis": pad_slots(scene.emphasis),
            "masks": pad_slots(upsample_masks(scene.attention, space.shape[:2])),
            "original": original,
            "inpainting_mask": inpainting_mask[..., None],
        }
        return SamplerInputs(**inputs, **_sample_noise(np.uint32(request.seed), space.shape))


def get_default_batch_size() -> int:
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH_SIZE


@lru_cache(maxsize=8)
def _compile_sampler(method: Method, mesh: Mesh, guided: bool) -> Callable[..., Array]:
    def gather_and_generate(
        trainable: Params, frozen: Params, inputs: SamplerInputs, *rest: Any
    ) -> Array:
        trainable, frozen = jax.lax.with_sharding_constraint(
            (trainable, frozen), get_replicated_sharding(mesh)
        )
        if not method.decoder_traits.is_denoiser:
            return reconstruct_batch(method, trainable, frozen, inputs)
        return generate_batch(method, trainable, frozen, inputs, *rest, guided=guided)  # type: ignore[misc]

    return jit(bind_mesh(gather_and_generate, mesh))


_encode_latents = jax.jit(LatentSpace.encode_images, static_argnums=0)


@partial(jax.jit, static_argnums=1)
def _sample_noise(seed: int, shape: tuple[int, ...]) -> dict[str, Array]:
    noise_key, key = jax.random.split(make_named_key(seed, "generate"))
    return {"initial_noise": jax.random.normal(noise_key, shape), "key": jax.random.key_data(key)}


def _render_edit_mask(scene: Scene, size: tuple[int, int]) -> Image.Image:
    """Returns a mask of the edited patches and their neighbours, which hold an object's edge."""
    patches = Image.fromarray(scene.edited * np.uint8(255)).filter(ImageFilter.MaxFilter(3))
    return patches.resize(size[::-1], Image.Resampling.BILINEAR).point(lambda v: min(2 * v, 255))


def _postprocess_image(
    request: GenerationRequest, pixels: Float[np.ndarray, "H W 3"]
) -> Image.Image:
    image = Image.fromarray(((pixels.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8))
    image = image.resize(request.scene.size[::-1], Image.Resampling.BICUBIC)
    if request.keep:  # a VAE would blur the kept pixels, and so would the model's size
        return Image.composite(
            image, request.keep, _render_edit_mask(request.scene, request.scene.size)
        )
    return image
