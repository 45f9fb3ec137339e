"""Generates reconstructions and new images, and compares them with real images."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image
from tqdm import tqdm

from ocd.config.validation import MAX_SEED
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.views import Views
from ocd.evaluation.image_quality import fidelity
from ocd.evaluation.segmentation.protocol import Scores
from ocd.inference.generator import GenerationRequest, Generator
from ocd.runtime import distributed
from ocd.scene import Scene, make_scene_from_slots
from ocd.storage import hash_json, write_atomically

BATCH_SIZE = 64
DISTANCES = {"inception": ("fid", "kid"), "dinov2": ("fd_dinov2", "kd_dinov2")}
Pixels = UInt8[np.ndarray, "s s 3"]
Indices = Int[np.ndarray, " n"]


def generate_scene_images(
    generator: Generator, scenes: Iterable[Scene], seed: int, slots: int
) -> Iterator[Pixels]:
    """Yields each scene's image. Its noise depends on its index, and not on its batch."""
    first_seed = seed * 1_000_003
    requests = (
        GenerationRequest(scene, (first_seed + i) % (MAX_SEED + 1))
        for i, scene in enumerate(scenes)
    )
    return map(np.asarray, generator.generate_images(requests, slots))


def compose_scenes(scenes: list[Scene], seed: int) -> Iterator[Scene]:
    """Yields scenes as in SlotDiffusion: slot k of scene i is from shuffled scene i + k."""
    indices = np.random.default_rng(seed).permutation(len(scenes))
    for i, scene in enumerate(scenes):
        donors = indices.take(range(i, i + len(scene.slots)), mode="wrap")
        slots = np.stack([scenes[donor].slots[k] for k, donor in enumerate(donors)])
        yield make_scene_from_slots(slots, scene.state, scene.size)


def iterate_single_slots(scenes: list[Scene]) -> Iterator[Scene]:
    for scene in scenes:
        for slot, state in zip(scene.slots, scene.state, strict=True):
            yield make_scene_from_slots(slot[None], state[None], scene.size)


@dataclass(frozen=True)
class ImageQualityEvaluator:
    """Compares generated images with real ones, by their pixels and by `networks`' features."""

    networks: dict[str, Any]
    fid_size: int

    def score_reconstructions(
        self, generated_images: Iterable[Pixels], views: Views, indices: Indices, seed: int
    ) -> tuple[list[Scores], Scores]:
        """Returns the per-image metrics and the set-level metrics."""
        image_scores: list[Scores] = []

        def score_pair(item: tuple[int, Pixels]) -> tuple[Pixels, Pixels, Scores]:
            index, generated_image = item
            image = views.load_pixels(index)
            return image, generated_image, fidelity.compute_pixel_metrics(image, generated_image)

        def iterate_scored_images() -> Iterator[Pixels]:
            results = map_with_prefetch(
                score_pair, zip(indices.tolist(), generated_images, strict=True), THREAD_COUNT
            )
            for chunk in batched(results, BATCH_SIZE):
                images, reconstructed, scores = zip(*chunk, strict=True)
                if lpips := self.networks.get("lpips"):
                    distances = lpips(np.stack(images), np.stack(reconstructed)).tolist()
                    scores = tuple(s | {"lpips": d} for s, d in zip(scores, distances, strict=True))
                image_scores.extend(scores)
                yield from reconstructed

        overall = self.compare_image_sets(
            "reconstruction", iterate_scored_images(), len(indices), views, indices, seed
        )
        return image_scores, {
            key: value for key, value in overall.items() if not key.startswith("is")
        }

    def compare_image_sets(
        self,
        title: str,
        generated_images: Iterable[Pixels],
        image_count: int,
        real: Views,
        indices: Indices,
        seed: int,
    ) -> Scores:
        names = [name for name in DISTANCES if name in self.networks]
        outputs = self._embed_images(names, title, generated_images, image_count)
        scores: Scores = {}
        for name in names if min(image_count, len(indices)) > 1 else ():
            sets = self._load_real_features(name, real, indices), outputs[name]["features"]
            frechet, kernel = DISTANCES[name]
            scores[frechet] = fidelity.frechet_distance(*sets)
            scores[kernel] = fidelity.kernel_distance(*sets, seed=seed)
        if "inception" in outputs and image_count >= 20:
            logits = np.random.default_rng(seed).permutation(outputs["inception"]["logits"])
            scores["is"] = fidelity.inception_score(logits)
            complete_groups = logits[: image_count - image_count % 10]
            scores["is_groups_of_10"] = fidelity.inception_score(complete_groups, image_count // 10)
        return scores

    def _embed_images(
        self, names: list[str], title: str, generated_images: Iterable[Pixels], image_count: int
    ) -> dict[str, dict[str, np.ndarray]]:
        parts: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in names}
        scaled = map(
            self._downscale_image,
            tqdm(generated_images, title, image_count, leave=False, disable=None),
        )
        for chunk in batched(scaled, BATCH_SIZE):
            for name in names:
                parts[name].append(self.networks[name](np.stack(chunk)))
        return {
            name: {key: np.concatenate([part[key] for part in chunks]) for key in chunks[0]}
            for name, chunks in parts.items()
        }

    def _load_real_features(self, name: str, views: Views, indices: Indices) -> np.ndarray:
        """Returns cached features, since every seed and guidance uses the same real images."""
        dataset_directory = views.dataset.directory
        identity = self.networks[name].identity
        key = hash_json(identity, views.size, self.fid_size, indices.tolist())
        path = (
            dataset_directory.parents[1] / "encoded" / f"{dataset_directory.name}-{name}-{key}.npy"
        )
        cached = None
        with suppress(FileNotFoundError, EOFError, ValueError):  # missing or truncated
            cached = np.load(io.BytesIO(path.read_bytes()))
        if distributed.all_reduce_and(cached is not None) and cached is not None:
            return cached
        images = map_with_prefetch(views.load_pixels, indices.tolist(), THREAD_COUNT)
        features = self._embed_images([name], "real images", images, len(indices))[name]["features"]
        np.save(content := io.BytesIO(), features)
        write_atomically(path, content.getvalue())
        return features

    def _downscale_image(self, pixels: Pixels) -> Pixels:
        if len(pixels) <= self.fid_size:
            return pixels
        size = self.fid_size, self.fid_size
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
