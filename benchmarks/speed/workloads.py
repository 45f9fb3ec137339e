"""ocd's workloads: the code that users run, on random full-size weights."""

import json
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from benchmarks import synthetic_data
from benchmarks.flops import count_flops
from benchmarks.full_size import get_frozen_shapes, make_full_networks
from benchmarks.speed.measure import PrepareTask, Settings, Task, measure_task
from ocd.checkpoints.loader import ModelParams
from ocd.cli.segment import segment_images
from ocd.data.builder import build_dataset
from ocd.data.datasets import find_builder
from ocd.data.feature_cache import FeatureCache, FrozenEncoder
from ocd.data.loader import iterate_batches
from ocd.data.views import Views
from ocd.evaluation.segmentation.protocol import score_image
from ocd.inference.generator import GenerationRequest, Generator, resolve_sampling_options
from ocd.method.factory import build_method, get_compute_dtype
from ocd.method.method import Method, Params
from ocd.model import Model
from ocd.models.attention.selection import select_attention_implementation
from ocd.models.layers import cast_frozen_params
from ocd.runtime.allocator import retain_freed_memory
from ocd.runtime.jit import jit
from ocd.runtime.sharding import get_replicated_sharding, jit_data_parallel, make_mesh, shard_batch
from ocd.scene import make_scene_from_slots
from ocd.training.compilation import compile_within_memory
from ocd.training.optimizer import make_optimizer
from ocd.training.step import TrainState, make_step


def make_random_params(shapes: Params, dtype: DTypeLike) -> Params:
    """Returns weights that keep activations near unit scale. Denormals would slow a CPU."""
    rng = np.random.default_rng(0)
    pool = rng.random(2 * max(x.size for x in jax.tree.leaves(shapes)), np.float32) * 2 - 1

    def fill_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        values = pool[rng.integers(len(pool) // 2) :][: leaf.size].reshape(leaf.shape)
        if "scale" in str(path[-1]):
            return 1 + values / 50
        return values * np.float32(np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.02)

    return cast_frozen_params(jax.tree.map_with_path(fill_leaf, shapes), dtype)


def make_random_method(config: ConfigDict, *requested: str) -> tuple[Method, Params, Params]:
    """Returns the method, its trainable tree, and the `requested` groups of its frozen tree."""
    networks = make_full_networks(config)
    method = build_method(config, networks, select_attention_implementation("auto"))
    frozen, finetuned = get_frozen_shapes(networks)
    trainable = jax.eval_shape(method.init, jax.random.key(0), finetuned)
    frozen = {name: shapes for name, shapes in frozen.items() if name in requested}
    return (
        method,
        make_random_params(trainable, np.float32),
        make_random_params(frozen, get_compute_dtype(config)),
    )


def make_random_images(settings: Settings) -> np.ndarray:
    size = settings.make_config().data.size
    return np.random.default_rng(0).integers(0, 256, (settings.batch_size, size, size, 3), np.uint8)


def prepare_step(settings: Settings, _: Path) -> Task:
    """Prepares the trainer's step, with the `microbatches` and `remat` that it would choose.

    As in a run, the VAE's moments are cached unless the crops are random.
    """
    config = settings.make_config()
    mesh = make_mesh(1)
    method, trainable, frozen = make_random_method(
        config, "backbone", "vae", "registers", "denoiser"
    )
    optimizer = make_optimizer(config.optimizer)
    batch = {"image": make_random_images(settings)}
    if config.data.crops:
        *grid, channels = method.space.shape
        batch["moments"] = np.zeros((settings.batch_size, *grid, 2 * channels), np.float32)
    batch = shard_batch(mesh, batch)  # a run prefetches it, and PyTorch's is on the device too
    state = jax.jit(
        lambda params: TrainState(jax.numpy.int32(0), params, optimizer.init(params)),
        out_shardings=get_replicated_sharding(mesh),
    )(trainable)
    frozen = jax.device_put(frozen, get_replicated_sharding(mesh))

    start_time = time.perf_counter()
    fitted = compile_within_memory(config, method, optimizer, mesh, (state, frozen, batch), True)
    compile_seconds = time.perf_counter() - start_time

    def run_once() -> float:
        nonlocal state
        state, metrics = fitted.step(state, frozen, batch)
        return float(metrics["loss"])

    # The FLOPs of a fused attention kernel cannot be counted.
    config.remat = fitted.settings.remat
    xla_method = build_method(config, make_full_networks(config), "xla")
    xla_step = make_step(xla_method, optimizer, mesh, (state, frozen), jax.random.key(0), 1)
    flop_count = count_flops(xla_step, state, frozen, batch)
    return Task(
        run_once, settings.batch_size, flop_count, compile_seconds, fitted.settings._asdict()
    )


def prepare_cache(settings: Settings, _: Path) -> Task:
    """Prepares the VAE's encoder, which runs once for each cached view."""
    method, _trainable, frozen = make_random_method(settings.make_config(), "vae")
    encode = jit_data_parallel(method.space.compute_moments, make_mesh(1), runs_alone=True)
    images = make_random_images(settings)
    flop_count = count_flops(jit(method.space.compute_moments), frozen, images)
    return Task(lambda: float(encode(frozen, images).std()), len(images), flop_count)


def prepare_sampling(settings: Settings, _: Path) -> Task:
    config = settings.make_config()
    method_and_params = make_random_method(config, "vae", "registers", "denoiser")
    generator = Generator(
        *method_and_params, resolve_sampling_options(config), make_mesh(1), settings.batch_size
    )
    slots = np.random.default_rng(0).normal(size=(config.slots.count, config.slots.size))
    scene = make_scene_from_slots(slots, slots, (settings.size,) * 2)
    requests = [GenerationRequest(scene, seed) for seed in range(settings.batch_size)]

    def run_once() -> float:
        return float(np.std(np.array(list(generator.generate_images(requests)))[:, 0]))

    return Task(run_once, len(requests))


def prepare_segment(settings: Settings, directory: Path) -> Task:
    config = settings.make_config()
    method, trainable, frozen = make_random_method(config, "backbone")
    params = ModelParams({"slots": trainable["slots"]}, frozen)
    loader: Any = SimpleNamespace(
        config=config, encoder=method.encoder, encoder_params=params, step=0, run_directory=None
    )
    model = Model(loader)
    paths = synthetic_data.write_coco_dataset(directory / "coco", settings.batch_size)

    def run_once() -> float:
        segment_images(model, {path: path.stem for path in paths}, directory / "out")
        return len(list(directory.glob("out/masks/*.png")))

    return Task(run_once, len(paths))


def prepare_scores(settings: Settings, _: Path) -> Task:
    """Computes all of the protocol's metrics. The result averages those that PyTorch computes."""
    pairs = synthetic_data.generate_mask_pairs(settings.batch_size)
    prefixes = ("fg_ari", "mbo", "miou")

    def run_once() -> float:
        records = [score_image(*pair) for pair in pairs]
        values = [x for record in records for key, x in record.items() if key.startswith(prefixes)]
        return float(np.mean(values))

    return Task(run_once, len(pairs))


def prepare_loader(settings: Settings, directory: Path) -> Task:
    """Prepares CODA's loader: pixels for DINOv2, and cached moments."""
    data = settings.make_config().data
    batch_size = synthetic_data.LOADER_BATCH_SIZE
    synthetic_data.write_coco_dataset(directory / "coco", settings.batch_size)
    data.dir = str(directory / "coco")
    views = Views(
        build_dataset(find_builder(data, "val"), directory / "cache"), data.size, flip=True
    )
    shape = (data.size // 8, data.size // 8, 8)
    encoder = FrozenEncoder(
        "moments", {}, shape, np.dtype("f4"), lambda x: np.zeros((len(x), *shape), "f4")
    )
    views = replace(
        views, cached={"moments": FeatureCache(views, encoder).fill_shards().read_entry}
    )
    steps = range(settings.batch_size // batch_size)
    return Task(
        lambda: sum(len(b["image"]) for b in iterate_batches(views, 0, batch_size, steps)),
        batch_size * len(steps),
    )


def prepare_peak(settings: Settings, _: Path) -> Task:
    """Prepares one large matrix product, which gives the device's peak FLOP rate."""
    size = 3000 if settings.platform == "cpu" else 16384  # powers of two alias in a CPU's cache
    x = jax.random.normal(jax.random.key(0), (size, size), settings.precision)
    square = jit(lambda x: x @ x, runs_alone=True)
    return Task(lambda: float(square(x)[0, 0]), 1, 2 * size**3)


WORKLOADS: dict[str, PrepareTask] = {
    **dict.fromkeys(["coda", "coda_fast", "codit_clevrtex", "codit_movi_e"], prepare_step),
    "cache": prepare_cache,
    "sampling": prepare_sampling,
    "segment": prepare_segment,
    "scores": prepare_scores,
    "loader": prepare_loader,
    "peak": prepare_peak,
}


def record_trace(settings: Settings, task: Task) -> None:
    if settings.profile_directory:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the host's work
        directory = Path(settings.profile_directory, settings.workload)
        with jax.profiler.trace(directory, profiler_options=options):
            task.run()


def get_device_peak_bytes() -> int:
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def main() -> None:
    settings = Settings.from_argv()
    prepare_task = WORKLOADS[settings.workload]
    is_training = prepare_task in (prepare_step, prepare_loader)
    with retain_freed_memory() if is_training else nullcontext():
        metrics = measure_task(
            settings, prepare_task, get_device_peak_bytes, partial(record_trace, settings)
        )
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
