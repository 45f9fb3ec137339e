"""Reads Stable Diffusion's scheduler config. It imports neither JAX nor PyTorch."""

from pathlib import Path

from ocd.weights.base_files import SCHEDULER
from ocd.weights.files import Options, read_options, require_implemented


def read_schedule(directory: Path) -> Options:
    """Returns the UNet's training noise schedule, with the keys of `config.diffusion`."""
    path = directory / SCHEDULER
    options = read_options(
        path,
        defaults={
            "num_train_timesteps": 1000,
            "beta_schedule": "linear",
            "beta_start": 0.0001,
            "beta_end": 0.02,
            "prediction_type": "epsilon",
        },
        fixed={"trained_betas": None, "rescale_betas_zero_snr": False},
    )
    value_mappings = {
        "beta_schedule": {s: s for s in ("linear", "scaled_linear")}
        | {"squaredcos_cap_v2": "cosine"},
        "prediction_type": {"epsilon": "noise", "v_prediction": "v", "sample": "clean"},
    }
    for key, names in value_mappings.items():
        require_implemented(options[key] in names, path, key, options[key])
    return {
        "steps": options["num_train_timesteps"],
        "schedule": value_mappings["beta_schedule"][options["beta_schedule"]],
        "beta_start": options["beta_start"],
        "beta_end": options["beta_end"],
        "prediction": value_mappings["prediction_type"][options["prediction_type"]],
    }


def read_spacing(directory: Path) -> Options:
    """Returns the timestep options. Missing keys take DDIM's defaults, but clip_sample=False."""
    path = directory / SCHEDULER
    options = read_options(
        path,
        defaults={
            "timestep_spacing": "leading",
            "steps_offset": 0,
            "set_alpha_to_one": True,
            "clip_sample": False,
        },
        fixed={"thresholding": False, "clip_sample_range": 1},
    )
    spacing = options["timestep_spacing"]
    require_implemented(
        spacing in ("leading", "trailing", "linspace"), path, "timestep_spacing", spacing
    )
    return options
