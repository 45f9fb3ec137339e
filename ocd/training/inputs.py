"""The inputs of a run: the two splits, the frozen encoders' caches and the fitted projection."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ocd.config.components import is_import_path
from ocd.config.validation import check_config
from ocd.data.builder import Builder, build_datasets
from ocd.data.datasets import find_builder
from ocd.data.feature_cache import FeatureCache, FrozenEncoder, encode_views
from ocd.data.views import Views
from ocd.method.compatibility import check_components
from ocd.method.factory import get_compute_dtype
from ocd.method.method import Params
from ocd.method.pretrained import ModelComponents, load_components
from ocd.models.backbones.projection import fit_projection
from ocd.outputs.hashing import hash_arrays
from ocd.runtime import distributed
from ocd.runtime.sharding import (
    get_replicated_sharding,
    jit_data_parallel,
    make_mesh,
    put_on_devices,
)
from ocd.storage import get_cache_directory, hash_json
from ocd.training.resume import resolve_inherited_keys
from ocd.training.validation import count_denoised_images

PROJECTION_IMAGE_COUNT = 256
ENCODER_TITLES = {"features": "Backbone", "moments": "VAE"}

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The views of both splits, which can be read after `fill_caches`."""

    train: Views
    val: Views | None
    encoders: dict[str, FrozenEncoder]
    caches: list[FeatureCache]

    def fill_caches(self) -> None:
        for cache in self.caches:
            cache.fill_shards()

    def get_batch_shapes(self, batch_size: int) -> dict[str, jax.ShapeDtypeStruct]:
        views = self.train
        encoders = self.encoders
        shapes = {name: (encoders[name].shape, encoders[name].dtype) for name in views.cached}
        if views.with_pixels:
            shapes["image"] = (views.size, views.size, 3), np.dtype(np.uint8)
        return {
            name: jax.ShapeDtypeStruct((batch_size, *shape), dtype)
            for name, (shape, dtype) in shapes.items()
        }

    def fit_projection(self, component_count: int) -> Params:
        """Fits the projection on the centre crops of evenly spaced training images."""
        if not component_count:
            return {}
        views = self.train
        stride = views.views_per_image * -(-views.image_count // PROJECTION_IMAGE_COUNT)
        view_indices = range(0, len(views), stride)
        features: Iterable[np.ndarray]
        if read_cached_features := views.cached.get("features"):
            features = map(read_cached_features, view_indices)
        else:
            features = encode_views(views, self.encoders["features"], view_indices)
        return {"projection": fit_projection(features, component_count)}


def find_builders(config: ConfigDict) -> dict[str, Builder]:
    splits = ("train", "val") if config.eval_every else ("train",)
    return {split: find_builder(config.data, split) for split in splits}


def prepare_inputs(config: ConfigDict, trust_code: bool = False) -> None:
    """Builds the datasets and the caches that a run with `config` would use."""
    distributed.initialize_distributed()
    config = resolve_inherited_keys(config, trust_code=trust_code)
    check_config(config)
    check_components(config)
    builders = find_builders(config)
    open_inputs(config, builders, load_components(config), config.steps).fill_caches()


def open_inputs(
    config: ConfigDict,
    builders: dict[str, Builder],
    components: ModelComponents,
    remaining_steps: int,
) -> Inputs:
    """Builds the datasets, and selects the encoders to cache for `remaining_steps` steps."""
    data = config.data
    encoders = _build_frozen_encoders(config, components)
    datasets = build_datasets(builders, get_cache_directory())
    for split, dataset in datasets.items():
        log.info("Data: %d images in %s/%s", len(dataset.records), builders[split].name, split)
    caches: list[FeatureCache] = []

    def attach_caches(split: str, views: Views, read_counts: dict[str, int]) -> Views:
        cached = {}
        for name, encoder in encoders.items():
            cache = FeatureCache(views, encoder)
            reserved_bytes = sum(selected.count_missing_bytes() for selected in caches)
            skip_reason = cache.get_skip_reason(
                read_counts[name], config.cache_limit_gb * 1e9, reserved_bytes
            )
            # Every process must compile the same step.
            if not distributed.all_reduce_and(not skip_reason):
                skip_reason = skip_reason or "another host cannot cache it"
                log.info(
                    "%s (%s): runs in the step, as %s", ENCODER_TITLES[name], split, skip_reason
                )
            else:
                log.info("%s (%s): read from the cache", ENCODER_TITLES[name], split)
                caches.append(cache)
                cached[name] = cache.shards.read_entry
        latent_key = {"pixels": "image", "features": "features", "vae": "moments"}[config.latent]
        with_pixels = not {"features", latent_key} <= cached.keys()
        return dataclasses.replace(views, cached=cached, with_pixels=with_pixels)

    val = None
    train = Views(datasets["train"], data.size, data.crops, data.flip, data.min_crop)
    train = dataclasses.replace(train, mirrored_pairs=config.distillation_clusters > 0)
    train = attach_caches(
        "train", train, dict.fromkeys(encoders, remaining_steps * config.batch_size)
    )
    if "val" in datasets:
        val = Views(datasets["val"], data.size)
        evaluation_count = 2 + remaining_steps // config.eval_every
        images_per_evaluation = {
            "features": config.eval_images,
            "moments": count_denoised_images(config, components.method),
        }
        read_counts = {
            name: evaluation_count * min(image_count, len(val))
            for name, image_count in images_per_evaluation.items()
        }
        val = attach_caches("val", val, read_counts)
    return Inputs(train, val, encoders, caches)


def _build_frozen_encoders(
    config: ConfigDict, components: ModelComponents
) -> dict[str, FrozenEncoder]:
    """Returns the encoders by cache priority. The VAE's cache saves far more time per byte."""
    encoder = components.method.encoder
    space = components.method.space
    encoders: dict[str, FrozenEncoder] = {}
    mesh = make_mesh(jax.local_device_count())  # hosts fill different shards

    def add_encoder(name: str, part: str, encode: Callable[..., Any], **settings: Any) -> None:
        compiled = jit_data_parallel(encode, mesh, runs_alone=True)
        params = {part: components.pretrained[part]}
        get_device_params = functools.cache(
            lambda: put_on_devices(params, get_replicated_sharding(mesh))
        )
        pixels = np.zeros((1, encoder.image_size, encoder.image_size, 3), np.uint8)
        output = jax.eval_shape(encode, params, pixels)
        settings |= {
            "weights": components.sources[part]["sha256"],
            "precision": np.dtype(get_compute_dtype(config)).name,
            "device": jax.devices()[0].device_kind,
        }
        encoders[name] = FrozenEncoder(
            name,
            settings,
            output.shape[1:],
            output.dtype,
            lambda x: compiled(get_device_params(), x),
            mesh.size,
        )

    if space.vae:
        add_encoder("moments", "vae", space.compute_moments)
    if not encoder.trains_backbone:
        settings = {"grid": encoder.feature_shape[0], "storage": encoder.storage_dtype}
        backbone = config.backbone
        if is_import_path(backbone.name) or backbone.kwargs:  # its code can change between runs
            settings["program"] = _hash_backbone_program(components)
        if backbone.features != "tokens":
            settings["features"] = backbone.features
        add_encoder("features", "backbone", encoder.compute_frozen_features, **settings)
    return encoders


def _hash_backbone_program(components: ModelComponents) -> str:
    """Returns a hash of the computation that the frozen backbone traces to, with its constants."""
    encoder = components.method.encoder
    shape = 1, encoder.image_size, encoder.image_size, 3
    params = {"backbone": components.pretrained["backbone"]}
    compute_features = jax.jit(encoder.compute_frozen_features)
    # The program's text omits large constants, so the features of one image stand for them.
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    features = np.asarray(compute_features(params, pixels))
    return hash_json(compute_features.lower(params, pixels).as_text(), hash_arrays(features))
