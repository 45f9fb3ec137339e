"""Stable Diffusion's files, in diffusers' layout."""

from ocd.weights.hub import File

WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors")
SCHEDULER = "scheduler/scheduler_config.json"
UNET_FILES = [
    File("unet/config.json"),
    File(SCHEDULER),
    File(f"unet/{WEIGHTS[0]}", [f"unet/{WEIGHTS[1]}"]),
]
VAE_FILES = [  # of a Stable Diffusion pipeline, or of a standalone VAE
    File("vae/config.json", ["config.json"]),
    File(f"vae/{WEIGHTS[0]}", [f"vae/{WEIGHTS[1]}", *WEIGHTS]),
]
