"""The evaluation that runs during training."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
from clu.parameter_overview import count_parameters
from jax.sharding import Mesh
from ml_collections import ConfigDict
from PIL import Image

from ocd.data.views import Views
from ocd.evaluation.evaluator import Evaluation, evaluate_predictions
from ocd.inference.generator import Generator, resolve_sampling_options
from ocd.inference.predict import BATCH_SIZE_PER_DEVICE, make_predict
from ocd.method.components import can_generate_images
from ocd.method.method import Method, Params
from ocd.scene import Scene
from ocd.visualization.slot_grid import generate_slot_grid

SEED = 0  # the default of `ocd evaluate`
GRID_SAMPLER_STEPS = 25
CPU_GRID_SAMPLER_STEPS = 6
MAX_CPU_GRID_PARAMETERS = 20e6  # a larger model takes a CPU many minutes for one grid


def count_denoised_images(config: ConfigDict, method: Method) -> int:
    """Returns the number of validation images to denoise.

    A denoiser that generates no masks is evaluated on one batch, because it may be very large.
    """
    if method.returns_masks:
        return config.eval_images
    return min(max(config.batch_size, 2), config.eval_images)


def make_validation(
    config: ConfigDict, method: Method, mesh: Mesh, views: Views
) -> Callable[[Params, Params], Evaluation]:
    predict_masks, predict_with_denoiser = (
        make_predict(model, mesh, runs_alone=True) for model in (method.encoder, method)
    )
    batch_size = BATCH_SIZE_PER_DEVICE * mesh.size
    score_size = config.data.score_size
    # About a microbatch at a time, which is known to fit. Images swap slots in pairs.
    denoiser_batch_size = min(batch_size, config.batch_size // config.microbatches)
    denoiser_batch_size += -denoiser_batch_size % math.lcm(2, mesh.size)

    def run_validation(trainable: Params, frozen: Params) -> Evaluation:
        params = trainable, frozen
        if method.returns_masks:
            return evaluate_predictions(
                predict_with_denoiser(params, SEED),
                views,
                score_size,
                batch_size,
                config.eval_images,
            )
        mask_evaluation = evaluate_predictions(
            predict_masks(params, SEED), views, score_size, batch_size, config.eval_images
        )
        image_count = count_denoised_images(config, method)
        denoiser_evaluation = evaluate_predictions(
            predict_with_denoiser(params, SEED), views, score_size, denoiser_batch_size, image_count
        )
        return replace(
            mask_evaluation,
            means=denoiser_evaluation.means | mask_evaluation.means,
            attention_grid=denoiser_evaluation.attention_grid,
        )

    return run_validation


def generate_slot_grids(
    config: ConfigDict,
    method: Method,
    mesh: Mesh,
    trainable: Params,
    frozen: Params,
    evaluation: Evaluation,
) -> list[Image.Image]:
    grid_count = config.eval_sheets if can_generate_images(config) else 0
    steps = GRID_SAMPLER_STEPS
    if jax.default_backend() == "cpu" and config.latent == "vae":
        generation_params = {
            "trained": trainable,
            "vae": frozen["vae"],
            "fixed": frozen.get("denoiser", {}),
        }
        grid_count = min(
            grid_count, int(count_parameters(generation_params) < MAX_CPU_GRID_PARAMETERS)
        )
        steps = CPU_GRID_SAMPLER_STEPS
    if not grid_count:
        return []
    sampling = resolve_sampling_options(config, steps=min(config.sampling.steps, steps))
    generator = Generator(method, trainable, frozen, sampling, mesh)
    grids = []
    for (_, images), outputs in zip(
        evaluation.previews[:grid_count], evaluation.outputs, strict=False
    ):
        scene = Scene(
            outputs["slots"], outputs["attention"], outputs["state"], (config.data.size,) * 2
        )
        grids.append(generate_slot_grid(generator, images["image"], scene, SEED))
    return grids
