"""Small configs and synthetic data."""

import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import ocd
from ocd.checkpoints.manager import CheckpointManager
from ocd.checkpoints.run_directory import write_config
from ocd.config.loading import load_preset
from ocd.data.images import read_image
from ocd.data.transforms import apply_view
from ocd.method.pretrained import load_components

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
UNET, VAE = (f"{part}/diffusion_pytorch_model.safetensors" for part in ("unet", "vae"))
TEXT = "text_encoder/model.safetensors"
VOCABULARY = {"!": 0, "a": 1, "a</w>": 2, "<|startoftext|>": 3, "<|endoftext|>": 4}


def shrink_config(config):
    config.update(steps=6, batch_size=8, log_every=2, checkpoint_every=3, eval_every=3)
    config.eval_sheets = config.concepts.images = 0
    config.precision = "float32"  # on a GPU too
    config.slots.update(count=3, size=8, hidden=8, out_size=8, iterations=2)
    config.denoiser.update(width=8, depth=1, heads=2)
    config.optimizer.update(warmup_steps=1, name="adamw")
    return config


def reduce_preset(config, base, dinov2):
    """Shrinks any preset so that it trains for three steps in seconds."""
    config = shrink_config(config)
    has_frozen_backbone = config.backbone.name in ("dinov2", "dino")
    config.update(steps=3, base=str(base), latent_channels=min(config.latent_channels, 4))
    config.data.update(size=16, score_size=16, train_scenes=20, val_scenes=11)
    config.backbone.update(patch=2, width=8, multipliers=(1, 2), depth=1, heads=2)
    config.backbone.update(source=str(dinov2), size=28 if has_frozen_backbone else 0)
    if has_frozen_backbone:
        config.backbone.update(name="dinov2", features="tokens")
    config.backbone.components = min(config.backbone.components, 8)
    config.denoiser.multipliers = (1, 2)
    config.contrastive.start = 0
    config.concepts.images = 8
    config.sampling.steps = 2
    if config.denoiser.name == "stable_diffusion":
        config.slots.out_size = 0
    return config


def make_tiny_config():
    config = shrink_config(load_preset("demo")[1])
    config.data.update(size=16, score_size=16, train_scenes=20, val_scenes=11)
    config.backbone.width = 8
    return config


def make_photos_config(backbone, data, variant="codit"):
    config = shrink_config(load_preset(f"photos:{variant}")[1])
    config.data.update(dir=str(data), size=56, score_size=64, crops=2)
    config.backbone.update(source=str(backbone), components=8)
    config.latent_channels = 4
    config.denoiser.patch = 2
    return config


def make_coda_demo_config():
    config = shrink_config(load_preset("coda_demo")[1])
    config.data.update(size=16, score_size=16, train_scenes=20, val_scenes=11)
    config.backbone.width = 8
    config.contrastive.start = 3
    return config


def make_coda_config(base, backbone, data, preset="coda_coco"):
    config = shrink_config(load_preset(preset)[1])
    config.update(base=str(base), conditioning_dropout=0.3)
    config.data.update(dir=str(data), size=16, score_size=16)
    config.backbone.update(source=str(backbone), size=28)
    config.slots.out_size = 0
    config.contrastive.start = 0
    config.optimizer.learning_rate.update(slots=1e-3, denoiser=1e-3)
    return config


def make_codit_config(base, variant=""):
    config = shrink_config(load_preset(f"codit_coco:{variant}")[1])
    config.base = str(base)
    config.data.update(size=16, score_size=16)
    config.backbone.update(patch=2, width=8, multipliers=(1, 2), depth=1, heads=2)
    config.denoiser.multipliers = (1,)
    return config


def write_base(directory, unet, text_encoder, vae=None, noise=0.0):
    """Writes a Stable Diffusion with random weights, using diffusers and transformers."""
    import torch
    from diffusers import AutoencoderKL, PNDMScheduler, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    parts = {"unet": UNet2DConditionModel(**unet)}
    parts["text_encoder"] = CLIPTextModel(CLIPTextConfig(**text_encoder))
    if vae:
        parts["vae"] = AutoencoderKL(**vae)
    for name, part in parts.items():
        for parameter in part.parameters() if noise else ():  # so that no norm is the identity
            parameter.data += noise * torch.randn_like(parameter)
        part.save_pretrained(directory / name)
    scheduler = PNDMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    scheduler.save_pretrained(directory / "scheduler")
    tokenizer = CLIPTokenizer(VOCABULARY, merges=[], model_max_length=77)
    tokenizer.save_pretrained(directory / "tokenizer")
    return directory


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_image(seed, width=60, height=40):
    """Returns a smooth, asymmetric random image."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def load_sample_photo(shared, size):
    path = min((shared / "data/coco/train2017").glob("*.jpg"))
    return apply_view(read_image(path), size)[None] / np.float32(127.5) - 1


def write_photos(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        make_image(index, 60 + 7 * index, 90 - 3 * index).save(directory / f"{index:02}.jpg")
    return directory


def make_box_annotation(image, left, top, right, bottom, category=1, **fields):
    outline = [left, top, right, top, right, bottom, left, bottom]
    return {"image_id": image, "category_id": category, "segmentation": [outline], **fields}


def write_coco(directory):
    (directory / "annotations").mkdir(parents=True)
    for split, ids in [("train", range(8)), ("val", range(8, 13))]:
        (directory / f"{split}2017").mkdir()
        images, annotations = [], []
        for i in ids:
            make_image(i).save(directory / f"{split}2017" / f"{i}.jpg")
            images.append({"id": i, "file_name": f"{i}.jpg", "width": 60, "height": 40})
            annotations += [
                make_box_annotation(i, 12, 5, 30, 20 + i),
                make_box_annotation(i, 25, 15, 45, 35, category=7),
            ]
        content = json.dumps({"images": images, "annotations": annotations})
        (directory / "annotations" / f"instances_{split}2017.json").write_text(content)
    return directory


def perturb_params(params, scale=0.1):
    """Makes every weight non-zero: adaLN-Zero would otherwise hide the slots."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + scale * rng.standard_normal(x.shape, np.float32), params)


def compute_relative_error(actual, expected):
    """Returns the largest absolute difference divided by the largest magnitude in `expected`."""
    actual, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (actual, expected)
    )
    return np.abs(actual - expected).max() / np.abs(expected).max()


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def run_ocd(*arguments):
    """Runs `ocd` in a subprocess. Returns its standard output, and its peak memory in MiB."""
    command = [os.path.join(os.path.dirname(sys.executable), "ocd"), *map(str, arguments)]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return stdout, usage.ru_maxrss / 1024


def remove_timing(records):
    return [{k: v for k, v in record.items() if k != "images_per_second"} for record in records]


def load_trainable_params(run):
    return jax.device_get(ocd.load(run)._loader.loaded_method.trainable)


def make_train_command(config, workdir, *flags):
    path = Path(workdir).with_suffix(".py")
    body = f"c = default_config(); c.update({config.to_dict()!r}); return c"
    path.write_text(f"from ocd.config import default_config\ndef get_config(): {body}\n")
    return [sys.executable, "-m", "ocd.main", f"--config={path}", f"--workdir={workdir}", *flags]


def wait_until(condition, process, seconds=1800, poll_seconds=0.05):
    """Polls `condition` until it is true. Fails if `process` exits first, or after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, f"The process exited with status {process.returncode}."
        assert time.monotonic() < deadline, f"Timed out after {seconds} s."
        time.sleep(poll_seconds)


def write_run(config, directory):
    """Writes a run directory of random, nonzero weights, without training."""
    components = load_components(config)
    encoder = components.method.encoder
    config.slots.out_size = encoder.out_size
    shapes = jax.eval_shape(components.method.init, jax.random.key(0), components.finetuned)

    def sample_parameter(path, abstract_array):
        scale = np.prod(abstract_array.shape[:-1]) ** -0.5 if abstract_array.ndim > 1 else 0.1
        values = scale * sample_normal(*abstract_array.shape, seed=zlib.crc32(str(path).encode()))
        return np.float32(values + (path[-1].key == "scale"))

    arrays = jax.tree.map_with_path(
        sample_parameter, {"trainable": shapes} | encoder.get_fitted_shapes()
    )
    write_config(directory, config)
    CheckpointManager(directory).write_checkpoint(
        0, arrays, {"data": "", "frozen": components.sources}, keep=False
    )
    return directory
