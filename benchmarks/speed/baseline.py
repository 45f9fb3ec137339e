"""The papers' recipes in PyTorch, with mixed precision and fused attention.

Eager is the authors' recipe. `Settings.compiled` adds torch.compile, channels-last convolutions
and, where ocd has them too, cached latents.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from ml_collections import ConfigDict
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import synthetic_data
from benchmarks.speed import baseline_host, pytorch_networks
from benchmarks.speed.measure import PrepareTask, Settings, Task, measure_task
from benchmarks.speed.pytorch_networks import CONTEXT_SIZE, SCHEDULE
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.pytorch.dit import CompositionalDiT
from ocd.pytorch.slot_attention import SlotAttention
from ocd.pytorch.unets import UNetBackbone
from ocd.visualization.overlays import render_numbered_overlay, render_palette_image

PATCH_SIZE = 14
REGISTER_COUNT = 77
SEGMENT_BATCH_SIZE = 8
MAX_MICROBATCH_SIZE = 32  # CODA's authors' batch size per GPU
SCHEDULER = DDPMScheduler(*SCHEDULE)

Backpropagate = Callable[[Tensor], Tensor]  # accumulates the images' gradient; returns the loss


def get_device(settings: Settings) -> str:
    device = "cpu" if settings.platform == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("JAX has a GPU, but this PyTorch has no CUDA. Install its CUDA build.")
    return device


def enable_autocast(settings: Settings) -> torch.autocast:
    return torch.autocast(get_device(settings), torch.bfloat16, settings.precision == "bfloat16")


def optimize_network(settings: Settings, network: Any) -> Any:
    if not settings.compiled:
        return network
    return torch.compile(network.to(memory_format=torch.channels_last))


def freeze_network(settings: Settings, network: Any) -> Any:
    return network.type(getattr(torch, settings.precision)).requires_grad_(False).eval()


def make_vae(settings: Settings) -> Any:
    vae = freeze_network(settings, pytorch_networks.make_vae())
    vae.encoder = optimize_network(settings, vae.encoder)
    vae.decoder = optimize_network(settings, vae.decoder)
    return vae


def make_backbone(settings: Settings) -> Callable[[Tensor], Tensor]:
    network = optimize_network(settings, freeze_network(settings, pytorch_networks.make_dinov2()))
    scale = settings.make_config().backbone.size / settings.size

    def compute_features(images: Tensor) -> Tensor:
        grid = [round(length * scale / PATCH_SIZE) for length in images.shape[2:]]
        size = [count * PATCH_SIZE for count in grid]
        resized = interpolate(images, size, mode="bilinear", antialias=True)
        return network(resized).last_hidden_state[:, 1:].mT.unflatten(2, grid)

    return compute_features


def make_slot_attention(config: ConfigDict, channels: int) -> SlotAttention:
    names = ("count", "size", "hidden", "iterations", "start", "bi_level", "epsilon")
    options = {name: config.slots[name] for name in names}
    return SlotAttention(channels, out_size=CONTEXT_SIZE, **options)


def make_latent_sampler(settings: Settings) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """Returns a function from images to noisy latents, timesteps and the noise."""
    vae = make_vae(settings)
    is_cached = settings.compiled and settings.make_config().data.crops

    def sample_noisy_latents(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if is_cached:
            size = images.shape[-1] // 8
            posterior = DiagonalGaussianDistribution(images.new_zeros(len(images), 8, size, size))
        else:
            posterior = vae.encode(images).latent_dist
        clean = posterior.sample().float() * vae.config.scaling_factor
        noise = torch.randn_like(clean)
        t = torch.randint(1000, (len(clean),), device=clean.device)
        return SCHEDULER.add_noise(clean, noise, t), t, noise

    return sample_noisy_latents


def make_step_task(
    settings: Settings, trainable: list[Any], backpropagate_loss: Backpropagate
) -> Task:
    optimizer = torch.optim.AdamW(trainable, lr=2e-5, fused=True)
    size = settings.make_config().data.size
    images = torch.rand(settings.batch_size, 3, size, size) * 2 - 1

    def run_once() -> float:
        losses = [
            backpropagate_loss(microbatch) for microbatch in images.split(MAX_MICROBATCH_SIZE)
        ]
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().item()

    return Task(run_once, len(images))


def build_coda(settings: Settings) -> tuple[list[Any], Backpropagate]:
    config = settings.make_config()
    slot_count = config.slots.count
    compute_features = make_backbone(settings)
    sample_noisy_latents = make_latent_sampler(settings)
    encoder = optimize_network(settings, make_slot_attention(config, CONTEXT_SIZE))
    unet = freeze_network(settings, pytorch_networks.make_unet()).train()
    finetuned = []
    for name, parameter in unet.named_parameters():
        if any(f"attn2.to_{projection}" in name for projection in ("k", "v", "out")):
            parameter.data = parameter.data.float()
            finetuned.append(parameter.requires_grad_())
    if settings.remat:
        unet.enable_gradient_checkpointing()
    unet = optimize_network(settings, unet)
    registers = torch.randn(1, REGISTER_COUNT, CONTEXT_SIZE)
    is_register = torch.arange(slot_count + REGISTER_COUNT) >= slot_count

    def backpropagate_loss(images: Tensor) -> Tensor:
        batch_size = len(images)
        with enable_autocast(settings):
            noisy, t, noise = sample_noisy_latents(images)
            slot_noise = images.new_empty(batch_size // 2, slot_count, CONTEXT_SIZE).normal_()
            slots, _ = encoder(compute_features(images), slot_noise.repeat(2, 1, 1))
        swapped = torch.rand(batch_size, slot_count, 1, device=images.device) < 0.5
        negatives = torch.where(swapped, slots.roll(batch_size // 2, 0), slots)
        key_mask = (torch.rand(batch_size, 1, device=images.device) > 0.1) | is_register

        def run_pass(slots: Tensor, mask: Tensor | None, weight: float) -> tuple[Tensor, Tensor]:
            """Runs backward immediately, so that only one pass's activations are stored."""
            leaf = slots.detach().requires_grad_()
            with enable_autocast(settings):
                context = torch.cat([leaf, registers.expand(batch_size, -1, -1)], dim=1)
                prediction = unet(noisy, t, context, encoder_attention_mask=mask).sample
            loss = weight * mse_loss(prediction.float(), noise)
            loss.backward(inputs=[leaf, *finetuned] if weight > 0 else [leaf])
            assert leaf.grad is not None
            return loss.detach(), leaf.grad

        positive_loss, positive_gradient = run_pass(slots, key_mask, 1)
        negative_loss, negative_gradient = run_pass(negatives, None, -0.03)
        torch.autograd.backward([slots, negatives], [positive_gradient, negative_gradient])
        return positive_loss + negative_loss

    return [*finetuned, *encoder.parameters()], backpropagate_loss


def prepare_coda(settings: Settings, _: Path) -> Task:
    return make_step_task(settings, *build_coda(settings))


def count_coda_tflop_per_image() -> float:
    """Counts the authors' step with PyTorch's counter, on meta tensors."""
    with torch.device("meta"):
        _, backpropagate_loss = build_coda(Settings("coda", 2, 1, 512, "float32", False, "cpu"))
        with FlopCounterMode(display=False) as counter:
            backpropagate_loss(torch.empty(2, 3, 512, 512))
    return counter.get_total_flops() / 2 / 1e12


def prepare_codit(settings: Settings, _: Path) -> Task:
    config = settings.make_config()
    sample_noisy_latents = make_latent_sampler(settings)
    cnn = config.backbone
    widths = [cnn.width * multiplier for multiplier in cnn.multipliers]
    names = ("width", "depth", "heads", "patch", "mlp_ratio", "position_period")
    sizes = {name: config.denoiser[name] for name in names}
    networks = [
        UNetBackbone(cnn.patch, widths, depth=cnn.depth, heads=cnn.heads),
        make_slot_attention(config, cnn.width),
        CompositionalDiT(4, CONTEXT_SIZE, **sizes),
        CompositionalDiT(4, 1, **sizes),
    ]
    backbone, encoder, denoiser, unconditional_denoiser = (
        optimize_network(settings, network) for network in networks
    )

    def backpropagate_loss(images: Tensor) -> Tensor:
        present = images.new_ones(len(images), config.slots.count, dtype=torch.bool)
        empty_slots = images.new_zeros(len(images), 1, 1)
        with enable_autocast(settings):
            noisy, t, noise = sample_noisy_latents(images)
            slot_noise = images.new_empty(*present.shape, CONTEXT_SIZE).normal_()
            slots, _ = encoder(backbone(images), slot_noise)
            conditional = denoiser(noisy, t, slots, present).prediction
            unconditional = unconditional_denoiser(noisy, t, empty_slots, present[:, :1]).prediction
        loss = mse_loss(conditional.float(), noise) + mse_loss(unconditional.float(), noise)
        loss.backward()
        return loss.detach()

    return make_step_task(settings, list(nn.ModuleList(networks).parameters()), backpropagate_loss)


def prepare_sampling(settings: Settings, _: Path) -> Task:
    """Prepares the loop of diffusers' pipeline, with the slots and registers as its context."""
    config = settings.make_config()
    batch_size = settings.batch_size
    vae = make_vae(settings)
    unet = optimize_network(settings, freeze_network(settings, pytorch_networks.make_unet()))
    token_count = config.slots.count + REGISTER_COUNT
    context = torch.randn(2 * batch_size, token_count, CONTEXT_SIZE, dtype=vae.dtype)

    def run_once() -> float:
        scheduler = DDIMScheduler(*SCHEDULE, clip_sample=False)
        scheduler.set_timesteps(config.sampling.steps)
        latents = context.new_empty(batch_size, 4, *[settings.size // 8] * 2).normal_()
        timesteps = scheduler.timesteps
        for t, device_t in zip(timesteps, timesteps.to(latents.device), strict=True):
            predictions = unet(latents.repeat(2, 1, 1, 1), device_t, context).sample
            unconditional, conditional = predictions.chunk(2)
            guided = unconditional + config.sampling.guidance * (conditional - unconditional)
            latents = scheduler.step(guided, t, latents).prev_sample
        images = vae.decode(latents / vae.config.scaling_factor).sample.float()
        return float(((images.clip(-1, 1) + 1) * 127.5).byte().cpu().numpy()[:, :, 0].std())

    return Task(run_once, batch_size)


def prepare_segment(settings: Settings, directory: Path) -> Task:
    """Writes the files that `ocd segment` does, with the same functions and thread count."""
    config = settings.make_config()
    paths = synthetic_data.write_coco_dataset(directory / "coco", settings.batch_size)
    compute_features = make_backbone(settings)
    encoder = make_slot_attention(config, CONTEXT_SIZE)
    input_size = (round(settings.size * 4 / 3), settings.size)
    output_size = (synthetic_data.HEIGHT, synthetic_data.WIDTH)
    slot_noise = torch.randn(1, config.slots.count, CONTEXT_SIZE)

    def read_image(path: Path) -> tuple[Path, Image.Image, np.ndarray]:
        image = Image.open(path).convert("RGB")
        return path, image, np.asarray(image.resize(input_size, Image.Resampling.BILINEAR))

    def write_outputs(path: Path, image: Image.Image, labels: np.ndarray) -> None:
        render_palette_image(labels).save(directory / f"{path.stem}.png")
        render_numbered_overlay(image, labels).save(directory / f"{path.stem}.jpg", quality=90)

    @torch.no_grad()
    def run_once() -> float:
        with ThreadPoolExecutor(THREAD_COUNT) as writers:
            for examples in batched(
                map_with_prefetch(read_image, paths, THREAD_COUNT), SEGMENT_BATCH_SIZE
            ):
                batch_paths, images, pixels = zip(*examples, strict=True)
                batch = torch.from_numpy(np.stack(pixels)).to(slot_noise.device)
                with enable_autocast(settings):
                    features = compute_features(batch.movedim(3, 1) / 127.5 - 1)
                    _, masks = encoder(features, slot_noise)
                labels = interpolate(masks.float(), output_size, mode="bilinear").max(1).indices
                writers.map(write_outputs, batch_paths, images, labels.byte().cpu().numpy())
        return len(list(directory.glob("*.png")))

    return Task(run_once, len(paths))


def bind_device(prepare_task: PrepareTask) -> PrepareTask:
    def prepare_on_device(settings: Settings, directory: Path) -> Task:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        if get_device(settings) == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, as in JAX
        with torch.device(get_device(settings)):  # not while timing, as it slows every operation
            return prepare_task(settings, directory)

    return prepare_on_device


WORKLOADS: dict[str, PrepareTask] = {
    "coda": bind_device(prepare_coda),
    "codit_clevrtex": bind_device(prepare_codit),
    "codit_movi_e": bind_device(prepare_codit),
    "sampling": bind_device(prepare_sampling),
    "segment": bind_device(prepare_segment),
    "scores": bind_device(baseline_host.prepare_scores),
    "loader": baseline_host.prepare_loader,
}


def main() -> None:
    settings = Settings.from_argv()
    prepare_task = WORKLOADS[settings.workload]
    print(json.dumps(measure_task(settings, prepare_task, torch.cuda.max_memory_allocated)))


if __name__ == "__main__":
    main()
