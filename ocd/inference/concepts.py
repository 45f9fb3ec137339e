"""The concept library (CODiT, appendix E.1): k-means clusters of the training images' slots."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int
from ml_collections import ConfigDict
from safetensors.numpy import save
from scipy.cluster.vq import kmeans2
from tqdm import tqdm

from ocd.checkpoints.loader import ModelLoader
from ocd.config.validation import require_condition
from ocd.data.views import Views
from ocd.errors import UserError
from ocd.inference.dataset_predictions import Predict, iterate_predictions
from ocd.inference.predict import BATCH_SIZE_PER_DEVICE, make_predict
from ocd.runtime import distributed
from ocd.runtime.sharding import get_replicated_sharding, put_on_devices
from ocd.scene import Scene, make_scene_from_slots
from ocd.storage import get_cache_directory, write_atomically
from ocd.weights.files import read_tensors

FILE = "concepts.safetensors"
MAX_SLOTS_PER_CLUSTER = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Concepts:
    step: Int[np.ndarray, ""]  # of the checkpoint whose slots these are
    slots: Float[np.ndarray, "n d"]
    state: Float[np.ndarray, "n s"]
    cluster: Int[np.ndarray, " n"]

    def sample_scene(self, seed: int, size: int) -> Scene:
        """Returns a scene with one random slot of each cluster."""
        rng = np.random.default_rng(seed)
        indices = [rng.choice(np.flatnonzero(self.cluster == c)) for c in np.unique(self.cluster)]
        return make_scene_from_slots(self.slots[indices], self.state[indices], (size, size))

    def write_file(self, directory: Path) -> None:
        if distributed.is_primary_process():
            write_atomically(directory / FILE, save(vars(self)))


def read_concepts(loader: ModelLoader) -> Concepts | None:
    """Returns the saved library, or None unless it matches the model's step and weights."""
    try:
        concepts = Concepts(**read_tensors(loader.files.get_file(FILE)))
    except (UserError, TypeError):  # a damaged one is as easily made again
        return None
    return concepts if concepts.step == loader.step and loader.is_unchanged() else None


def build_concepts(
    config: ConfigDict,
    step: int,
    predict: Predict,
    train: Views,
    batch_size: int,
    has_step_count: bool = True,
) -> Concepts:
    """Clusters the slots of `train`. `has_step_count` is False for a converted checkpoint."""
    image_count = config.concepts.images
    if has_step_count:  # no more than the run has seen, so that a short trial stays short
        image_count = min(image_count, max(step, 1) * config.batch_size)
    rng = np.random.default_rng(0)
    indices = rng.permutation(train.image_count)[:image_count]
    results = iterate_predictions(predict, train, indices, batch_size)
    progress = tqdm(results, "concepts", len(indices), leave=False, disable=None)
    pairs = [(outputs["slots"], outputs["state"]) for _, outputs in progress]
    slots, state = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))

    cluster_count = min(config.concepts.count or config.slots.count, len(np.unique(slots, axis=0)))
    _, cluster = kmeans2(slots.astype(np.float64), cluster_count, iter=30, minit="++", seed=rng)
    # The images came in random order, so each cluster's first slots are a fair sample of it.
    kept_indices = np.concatenate(
        [np.flatnonzero(cluster == c)[:MAX_SLOTS_PER_CLUSTER] for c in range(cluster_count)]
    )
    log.info("Concept library: %d clusters, from %d training images", cluster_count, len(indices))
    return Concepts(np.array(step), slots[kept_indices], state[kept_indices], cluster[kept_indices])


def load_concepts(loader: ModelLoader, data: ConfigDict, mesh: Mesh, root: Any = None) -> Concepts:
    """Returns a finished run's library, or builds one from `data` or the directory `root`."""
    config = loader.config
    step = loader.step
    concepts = None if root else read_concepts(loader)
    if distributed.all_reduce_and(concepts is not None) and concepts:
        return concepts
    from ocd.data.builder import build_dataset  # TFDS is slow to import
    from ocd.data.datasets import find_builder, override_data_config

    problem = f"{loader.files.name} has no concept library of step {step}, and none can be made."
    require_condition(
        config.concepts.images > 0, f"{problem} Resume it with concepts.images above 0."
    )
    try:
        builder = find_builder(override_data_config(data, None, root, None), "train")
        train = Views(build_dataset(builder, get_cache_directory()), config.data.size)
    except UserError as error:
        raise UserError(f"{problem} It needs the training images. {error}") from error
    predict = make_predict(loader.encoder, mesh)(
        put_on_devices(loader.encoder_params, get_replicated_sharding(mesh)), 0
    )
    batch_size = BATCH_SIZE_PER_DEVICE * mesh.size
    concepts = build_concepts(
        config, step, predict, train, batch_size, has_step_count=loader.data is not None
    )
    is_own_data = (
        not root and builder.compute_fingerprints()[0] == loader.training_images.fingerprint
    )
    try:
        # A run stores one library, which that of an older step must not replace.
        is_current = loader.is_latest_checkpoint() and loader.is_unchanged()
        if loader.run_directory and is_own_data and is_current:
            concepts.write_file(loader.run_directory)
    except OSError as error:
        log.warning("The concept library is not saved, and will be made again: %s", error)
    return concepts
