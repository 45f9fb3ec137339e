"""Times `ocd.train` end to end: with its loader, feature cache, logging and a checkpoint."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import jax
import torch
from diffusers import PNDMScheduler
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import ocd
from benchmarks import synthetic_data
from benchmarks.speed import pytorch_networks
from benchmarks.speed.measure import Metrics, Settings, get_peak_gib
from benchmarks.speed.workloads import get_device_peak_bytes

BATCHES_PER_EPOCH = 2


def write_random_weights(directory: Path) -> None:
    """Writes Stable Diffusion to `directory`/base and DINOv2-B to `directory`/backbone."""
    torch.manual_seed(0)
    text_config = CLIPTextConfig(
        hidden_size=pytorch_networks.CONTEXT_SIZE, num_attention_heads=12, num_hidden_layers=1
    )
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    components = {
        "base/unet": pytorch_networks.make_unet(),
        "base/vae": pytorch_networks.make_vae(),
        "base/text_encoder": CLIPTextModel(text_config),
        "base/tokenizer": CLIPTokenizer(vocabulary, merges=[], model_max_length=77),
        "base/scheduler": PNDMScheduler(*pytorch_networks.SCHEDULE),
        "backbone": pytorch_networks.make_dinov2(),
    }
    for name, component in components.items():
        component.save_pretrained(directory / name)


def measure_training(settings: Settings, directory: Path) -> Metrics:
    """Times two logging intervals of `steps` steps with a checkpoint between, after a warm-up."""
    write_random_weights(directory)
    for split, count in [("train", BATCHES_PER_EPOCH * settings.batch_size), ("val", 8)]:
        synthetic_data.write_coco_dataset(directory / "coco", count, split)
    config = settings.make_config()
    config.base = str(directory / "base")
    config.backbone.source = str(directory / "backbone")
    config.data.dir = str(directory / "coco")
    config.contrastive.start = 0
    config.update(
        steps=3 * settings.steps,
        log_every=settings.steps,
        checkpoint_every=2 * settings.steps,
        eval_every=0,
    )
    start_time = time.perf_counter()
    ocd.train(config, directory / "run")
    total_seconds = time.perf_counter() - start_time

    lines = (directory / "run/metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines[-2:]]
    images_per_second = statistics.harmonic_mean([r["images_per_second"] for r in records])
    return {
        "images_per_second": images_per_second / jax.device_count(),  # the others use one device
        # All but the steps: also reading the weights and filling the cache.
        "compile_seconds": total_seconds - config.steps * config.batch_size / images_per_second,
        "peak_gib": get_peak_gib(settings, get_device_peak_bytes),
        "tflop_per_second": 0,
        "result": records[-1]["loss"],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["OCD_CACHE"] = f"{temporary_directory}/cache"
        print(json.dumps(measure_training(Settings.from_argv(), Path(temporary_directory))))
