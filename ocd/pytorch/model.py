"""An export as one `nn.Module`. Images are [batch, 3, height, width], from -1 to 1."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from ocd.config.validation import MAX_RESOLUTION, MAX_SLOTS, check_integer, require_condition
from ocd.data.images import to_image
from ocd.data.transforms import compute_input_size
from ocd.errors import UserError
from ocd.pytorch import loading
from ocd.pytorch.dit import DenoiserOutput
from ocd.weights import model_files as names

Images = Float[Tensor, "b 3 H W"]
Latents = Float[Tensor, "b c h w"]
NETWORKS = ("backbone", "denoiser", "unconditional")  # in model.safetensors
TOKENS = ("register_tokens", "negative_tokens")


def load(name: Any, backbone: Any = None, base: Any = None, denoiser: bool = True) -> "Model":
    """Loads an export that `ocd export` wrote, in evaluation mode.

    Args:
        name: The export's directory, or its hf:// name.
        backbone: A directory or hub id that overrides the frozen backbone's source.
        base: A directory or hub id that overrides the source of Stable Diffusion or the VAE.
        denoiser: If False, loads only the encoder, which is enough for masks.

    Example:
        model = ocd.pytorch.load("export")
        slots, masks = model.encode(model.preprocess("photo.jpg"))
    """
    files = names.ModelFiles(name)
    if not (description := names.read_description(files)):
        raise UserError(
            f"{files.name} is not an export. Make one with `ocd export MODEL --out=DIR`."
        )
    return Model(files, description, backbone, base, denoiser).eval()


class Model(nn.Module):
    """An export as a PyTorch module. Create it with `load`.

    Its submodules are `backbone`, `slot_attn`, `denoiser`, and optionally `unconditional` and
    `vae`.
    """

    def __init__(
        self,
        files: names.ModelFiles,
        description: dict[str, Any],
        backbone: Any,
        base: Any,
        denoiser: bool,
    ) -> None:
        super().__init__()
        self.config, self.preprocessing = description["config"], description["preprocessing"]
        sizes, pinned = description["networks"], description["origin"]["frozen"]
        loading.require_port(sizes["backbone"])
        loading.require_port(sizes["slot_attention"])
        self._decoder_sizes = sizes.get("denoiser", {})
        encoder_tensors, other_tensors = (
            loading.read_torch_tensors(files.get_file(n))
            for n in (names.ENCODER, names.OTHER_WEIGHTS)
        )
        encoder_tensors.pop("slot_attn.pos.pe", None)  # it is computed, for a grid of any shape
        self.slot_attn = loading.load_network(
            sizes["slot_attention"], encoder_tensors, "slot_attn."
        )
        if "feature_dtype" in self.preprocessing:  # it is frozen
            source = backbone or names.resolve_backbone_source(files, description)
            self.backbone = loading.load_frozen_backbone(
                sizes["backbone"], str(source), pinned["backbone"]
            )
        else:
            self.backbone = loading.load_network(sizes["backbone"], other_tensors, "backbone.")
        extra_noise = other_tensors.pop("extra_noise", torch.empty(1, 0, self.slot_attn.size))
        self.register_buffer("extra_noise", extra_noise, persistent=False)
        buffers = {"start_noise", "alpha_bars"}
        projection = {"projection.mean", "projection.axes"}
        expected_names = buffers | (projection if self.config["backbone"]["components"] else set())
        buffer_names = {name for name in other_tensors if name.partition(".")[0] not in NETWORKS}
        if buffer_names != expected_names:
            mismatched_names = sorted(buffer_names ^ expected_names)
            raise UserError(f"{files.name} has missing or unknown tensors: {mismatched_names}.")
        for name in sorted(expected_names):
            self.register_buffer(name.replace(".", "_"), other_tensors[name])
        if not denoiser or not loading.has_port(self._decoder_sizes):
            return

        base = str(base or self.config["base"])
        self.vae: Any = loading.load_vae(base, pinned) if self.config["latent"] == "vae" else None
        if "denoiser" in sizes:
            self.denoiser = loading.load_network(sizes["denoiser"], other_tensors, "denoiser.")
        else:
            if "unet" not in pinned:
                loading.check_schedule(base, self.config["diffusion"])
            trained = self.config["denoiser"]["finetune"]
            finetuned = loading.read_torch_tensors(files.get_file(names.UNET)) if trained else {}
            self.denoiser = loading.load_stable_diffusion(base, pinned, finetuned)
        if self.config["denoiser"]["unconditional"]:
            unconditional_sizes = sizes["denoiser"] | {"slot_size": 1}
            self.unconditional = loading.load_network(
                unconditional_sizes, other_tensors, "unconditional."
            )
        if learned := [encoder_tensors[name] for name in TOKENS if name in encoder_tensors]:
            self.registers: Any = nn.Parameter(learned[0])
        elif self.config["registers"]["kind"] != "none":
            self.register_buffer("registers", encoder_tensors["null_embedding"])
        else:
            self.registers = None  # not a buffer, since `torch.export` fails on one that is None

    def preprocess(self, image: Any, resolution: int | None = None) -> Images:
        """Returns a batch from -1 to 1, resized as in `ocd segment`.

        Args:
            image: A path, a PIL image or an array, or a list of them with one aspect ratio.
            resolution: The size of the short side, in pixels. The default is the model's.

        Example:
            images = model.preprocess(["a.jpg", "b.jpg"], resolution=448)
        """
        trained_size = self.preprocessing["short_side"]
        if resolution is None:
            resolution = self.config.get("inference", {}).get("resolution") or trained_size
        check_integer("resolution", resolution, trained_size, max(trained_size, MAX_RESOLUTION))
        pixels = []
        for pil_image in map(to_image, image if isinstance(image, list | tuple) else [image]):
            size = compute_input_size(pil_image, resolution)
            pixels.append(np.asarray(pil_image.resize(size, Image.Resampling.BILINEAR)))
        require_condition(bool(pixels), "The batch is empty. Give at least one image.")
        require_condition(
            len({array.shape for array in pixels}) == 1,
            "The batch's images differ in aspect ratio. Encode them one at a time.",
        )
        return torch.tensor(np.stack(pixels)).movedim(3, 1).to(self.start_noise) / 127.5 - 1

    def features(self, images: Images) -> Float[Tensor, "b c h w"]:
        """Returns the backbone's features of `images`, as Slot Attention receives them.

        Args:
            images: A batch from -1 to 1, as `preprocess` returns.

        Example:
            features = model.features(images)
        """
        preprocessing = self.preprocessing
        if patch := getattr(self.backbone, "patch", None):
            stride = 2 ** (len(getattr(self.backbone, "down_blocks", [0])) - 1)
            grid = (
                n * preprocessing["feature_grid"] / preprocessing["short_side"]
                for n in images.shape[2:]
            )
            size = [round(n / stride) * stride * patch for n in grid]
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        if "feature_dtype" not in preprocessing:
            return self.backbone(images)
        mean, std = (
            images.new_tensor(preprocessing[f"backbone_{n}"])[:, None, None]
            for n in ("mean", "std")
        )
        x = self.backbone(((images + 1) / 2 - mean) / std)
        feature_dtype = getattr(torch, preprocessing["feature_dtype"])
        x = x.to(feature_dtype).to(x.dtype)  # rounded as in training
        if not self.config["backbone"]["components"]:
            return x
        return ((x.movedim(1, -1) - self.projection_mean) @ self.projection_axes).movedim(-1, 1)

    def encode(
        self,
        images: Any,
        noise: Float[Tensor, "#b k s"] | None = None,
        *,
        slots: int | None = None,
        resolution: int | None = None,
    ) -> tuple[Float[Tensor, "b k d"], Float[Tensor, "b k h w"]]:
        """Returns the slots, and their soft masks on the backbone's grid.

        Args:
            images: A tensor from -1 to 1, as `preprocess` returns, or anything that it takes.
            noise: [1 or batch, slot, slots.size], which sets the slot count. The default is the
                noise of seed 0.
            slots: The number of slots, without `noise`. The default is the trained one.
            resolution: As in `preprocess`, if `images` is not a tensor.

        Example:
            slots, masks = model.encode(["a.jpg", "b.jpg"], slots=10)
        """
        if isinstance(images, Tensor):
            require_condition(
                resolution is None, "A tensor is not resized. Give resolution to preprocess."
            )
        else:
            images = self.preprocess(images, resolution)
        require_condition(
            noise is None or slots is None, "Give noise or slots, since each sets the count."
        )
        if slots is not None:
            check_integer("slots", slots, 1, MAX_SLOTS)
            noise = torch.cat([self.start_noise, self.extra_noise], dim=1)[:, :slots]
            require_condition(
                noise.shape[1] == slots,
                f"This export has the noise of {noise.shape[1]} slots, but slots is {slots}. Give "
                "noise, or export the model again.",
            )
        return self.slot_attn(self.features(images), self.start_noise if noise is None else noise)

    forward = encode

    def denoise(
        self,
        noisy: Latents,
        t: Int[Tensor, " b"],
        slots: Float[Tensor, "b k d"],
        present: Bool[Tensor, "b k"] | None = None,
    ) -> DenoiserOutput:
        """Returns the prediction, and the masks of a per-slot denoiser or else None.

        `config["diffusion"]["prediction"]` names what is predicted.

        Args:
            noisy: The noisy latents.
            t: The timestep of each example.
            slots: The slots to condition on.
            present: A mask that is False for the slots to omit. The default keeps all.

        Example:
            prediction, masks = model.denoise(noisy, torch.tensor([500]), slots)
        """
        self._require_denoiser()
        present = slots.new_ones(slots.shape[:2], dtype=torch.bool) if present is None else present
        if self.registers is None:
            return self.denoiser(noisy, t, slots, present)
        kind = self.config["registers"]["kind"]
        register_count = self.registers.shape[1]
        slot_counts = present.sum(1)
        masked_counts = {
            "prompt_tail": slot_counts,
            "prompt": 0 * slot_counts,
            "learned": 0 * slot_counts,
        }.get(kind, register_count * (slot_counts > 0))
        key_mask = torch.cat(
            [present, torch.arange(register_count).to(slot_counts) >= masked_counts[:, None]], dim=1
        )
        tokens = torch.cat([slots, self.registers.expand(len(slots), -1, -1)], dim=1)
        if self._decoder_sizes:  # Stable Diffusion's UNet has its own config instead
            return self.denoiser(noisy, t, tokens, key_mask)
        return DenoiserOutput(
            self.denoiser(noisy, t, tokens, encoder_attention_mask=key_mask).sample
        )

    def to_latents(self, images: Images) -> Latents:
        """Returns the denoiser's clean input. With a VAE, it is the scaled posterior mean.

        Args:
            images: A batch from -1 to 1.

        Example:
            latents = model.to_latents(images)
        """
        if self.config["latent"] == "features":
            return self.features(images)[:, : self.config["latent_channels"] or None]
        self._require_denoiser()
        return (
            self.vae.encode(images).latent_dist.mean * self._get_latent_scale()
            if self.vae
            else images
        )

    def to_images(self, latents: Latents) -> Images:
        """Decodes `latents` with the VAE, or returns them unchanged if there is none.

        Args:
            latents: A batch as `to_latents` returns.

        Example:
            images = model.to_images(latents)
        """
        if self.config["latent"] == "features":
            raise UserError(
                "This model denoises a backbone's features, so it cannot generate images."
            )
        self._require_denoiser()
        return self.vae.decode(latents / self._get_latent_scale()).sample if self.vae else latents

    def _require_denoiser(self) -> None:
        loading.require_port(self._decoder_sizes)
        if not hasattr(self, "denoiser"):
            raise UserError("This needs the full model. Load it without denoiser=False.")

    def _get_latent_scale(self) -> float:
        return self.config["latent_scale"] or self.vae.config.scaling_factor
