"""Exact nearest-neighbor search over the objects that `ocd detect` wrote."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc
from pycocotools import mask as coco_mask

from ocd.config.validation import check_integer, require_condition
from ocd.data.images import to_image
from ocd.errors import UserError
from ocd.inference.categories import cluster_objects
from ocd.inference.detected_object import DetectedObject
from ocd.inference.inputs import ImageLike
from ocd.masks.rle import Rle, encode_rle
from ocd.outputs.hashing import hash_file
from ocd.outputs.object_table import ObjectTable
from ocd.storage import is_bucket, to_path

MAX_RESULT_COUNT = 10_000
MAX_OVERLAP = 0.5  # of the smaller of two masks; above it, they are the same object
CATEGORY_EXAMPLE_COUNT = 8


@dataclass(frozen=True)
class StoredObject:
    """One row of objects.parquet."""

    id: int  # of its annotation in annotations.json
    file_name: str
    box: tuple[int, int, int, int]  # x, y, width and height
    score: float
    thumbnail: bytes = field(repr=False)  # a WebP file


@dataclass(frozen=True)
class SearchResult:
    query: DetectedObject
    objects: list[StoredObject]  # the most similar first
    similarities: list[float]  # the cosine similarity of each object to the query


@dataclass(frozen=True)
class Category:
    size: int  # the number of well-scored objects in it
    examples: list[StoredObject]  # the most typical first, at most one for each image


class ObjectIndex:
    """Finds similar objects in the output of `ocd detect`. It holds the embeddings in memory.

    Args:
        directory: The `--out` of `ocd detect`. It needs only its objects.parquet.

    Attributes:
        object_count: The number of objects.
        model_record: The location, step and fingerprint of the model that detected them.

    Example:
        >>> index = ocd.ObjectIndex("found")
        >>> result = index.search("photos/street.jpg", at=(120, 80))
        >>> file_names = [found.file_name for found in result.objects]
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        require_condition(
            not is_bucket(directory), f"{directory} is in a bucket. Copy or mount it, to search it."
        )
        self._table = table = ObjectTable(to_path(directory))
        require_condition(
            table.row_count > 0,
            f"{table.path} has no objects. Run `ocd detect` with a lower --min_score.",
        )
        self.object_count = table.row_count
        self.model_record = table.model
        self._embeddings = table.read_embeddings()
        self._image_hashes = table.read_column("image_sha256")

    def has_image(self, image: ImageLike) -> bool:
        """Returns whether `image` is a file with the content of one that has stored objects.

        Args:
            image: An image, in any form that `Model.encode` accepts.

        Example:
            >>> needs_model = not index.has_image("new.jpg")
        """
        return bool(self._find_rows(_hash_image_file(image)))

    def search(
        self, image: ImageLike, at: Sequence[int], count: int = 20, model: Any = None
    ) -> SearchResult:
        """Finds the objects that are most similar to the best-scored one at a pixel of `image`.

        Masks of one image that mostly overlap count as one object, and the query is no result.

        Args:
            image: An image, in any form that `Model.encode` accepts.
            at: The pixel's x and y.
            count: The maximum number of results.
            model: The `Model` that detected the stored objects. It is needed unless `has_image`.

        Raises:
            UserError: If no object contains the pixel, or `model` is missing or another model.

        Example:
            >>> result = index.search("new.jpg", at=(120, 80), model=ocd.load("runs/photos"))
        """
        check_integer("count", count, 1, MAX_RESULT_COUNT)
        image_hash = _hash_image_file(image)
        if rows := self._find_rows(image_hash):
            objects = self._read_candidates(rows, at)
        else:
            image = to_image(image)
            check_pixel(at, (image.height, image.width))
            objects = self._detect_objects(image, model)
        query = _select_object(objects, *at)
        similarities = self._embeddings @ query.embedding.astype(np.float32)
        masks_by_image: dict[str | None, list[Rle]] = defaultdict(list)
        masks_by_image[image_hash].append(encode_rle(query.box_mask, query.box, query.image_size))
        indices = self._select_distinct(np.argsort(-similarities), count, masks_by_image)
        return SearchResult(
            query, self._read_stored_objects(indices), similarities[indices].clip(-1, 1).tolist()
        )

    def find_categories(self) -> list[Category]:
        """Groups the well-scored objects by k-means, and returns the largest groups first.

        Example:
            >>> sizes = [category.size for category in index.find_categories()]
        """
        categories = []
        scores = self._table.read_column("score").to_numpy()
        for cluster in cluster_objects(self._embeddings, scores):
            index_by_image: dict[str, int] = {}
            for index in cluster.sampled_indices.tolist():
                index_by_image.setdefault(self._image_hashes[index].as_py(), index)
            indices = list(index_by_image.values())[:CATEGORY_EXAMPLE_COUNT]
            categories.append(Category(cluster.size, self._read_stored_objects(indices)))
        return categories

    def _find_rows(self, image_hash: str | None) -> list[int]:
        if image_hash is None:
            return []
        return pc.indices_nonzero(pc.equal(self._image_hashes, image_hash)).to_pylist()

    def _detect_objects(self, image: ImageLike, model: Any) -> list[DetectedObject]:
        record = self.model_record
        require_condition(
            model is not None,
            f"The image is not a file that {self._table.path} has objects of, so model is needed. "
            f"Give the model that wrote it, which was at {record.location} from there.",
        )
        require_condition(
            model.fingerprint == record.fingerprint,
            f"The model at step {model.step} has other weights than the "
            f"one that wrote {self._table.path}, so their embeddings are not comparable. Give that "
            "model, or run `ocd detect` again with this one.",
        )
        return model.detect(image, **record.options)

    def _select_distinct(
        self, ranking: np.ndarray, count: int, masks_by_image: dict[str | None, list[Rle]]
    ) -> list[int]:
        """Returns the first `count` rows that overlap no earlier one, nor `masks_by_image`."""
        selected = []
        for start in range(0, len(ranking), 2 * count):
            indices = ranking[start : start + 2 * count].tolist()
            rows = self._table.read_rows(indices, ["segmentation"])
            for index, row in zip(indices, rows, strict=True):
                masks = masks_by_image[self._image_hashes[index].as_py()]
                if not any(_is_same_object(row["segmentation"], mask) for mask in masks):
                    masks.append(row["segmentation"])
                    selected.append(index)
                if len(selected) == count:
                    return selected
        return selected

    def _read_stored_objects(self, indices: list[int]) -> list[StoredObject]:
        rows = self._table.read_rows(indices, ["id", "file_name", "bbox", "score", "thumbnail"])
        return [StoredObject(box=tuple(row.pop("bbox")), **row) for row in rows]

    def _read_candidates(self, indices: list[int], at: Sequence[int]) -> list[DetectedObject]:
        """Decodes the masks of one image that contain the pixel, or all of them if none does."""
        rows = self._table.read_rows(indices, ["bbox", "score", "segmentation"])
        check_pixel(at, image_size := tuple(rows[0]["segmentation"]["size"]))
        pixel = encode_rle(np.ones((1, 1), bool), (at[0], at[1], 1, 1), image_size)
        pairs = list(zip(indices, rows, strict=True))
        containing = [pair for pair in pairs if _is_same_object(pair[1]["segmentation"], pixel)]
        objects = []
        for index, row in containing or pairs:
            x, y, width, height = box = tuple(row["bbox"])
            mask = coco_mask.decode(row["segmentation"])
            box_mask = mask[y : y + height, x : x + width].astype(bool)
            embedding = self._embeddings[index].copy()
            objects.append(DetectedObject(box, box_mask, row["score"], embedding, mask.shape))
        return objects


def check_pixel(at: Sequence[int], image_size: tuple[int, int]) -> None:
    """Raises `UserError` unless `at` is an x and a y inside an image of this height and width."""
    require_condition(np.shape(at) == (2,), f"at is {at!r}, but must be a pixel's x and y.")
    (x, y), (height, width) = at, image_size
    check_integer("at's x", x, -np.inf, np.inf)
    check_integer("at's y", y, -np.inf, np.inf)
    require_condition(
        0 <= x < width and 0 <= y < height,
        f"at={x},{y} is outside the {width} x {height} image. Give X,Y from its top left corner.",
    )


def _select_object(objects: list[DetectedObject], x: int, y: int) -> DetectedObject:
    """Returns the best-scored object whose mask contains the pixel."""
    require_condition(bool(objects), "The model finds no object in the image. Give another image.")
    for detected in sorted(objects, key=lambda detected: -detected.score):
        left, top, width, height = detected.box
        is_in_box = left <= x < left + width and top <= y < top + height
        if is_in_box and detected.box_mask[y - top, x - left]:
            return detected
    distances, pixels = [], []
    for detected in objects:
        mask_pixels = np.argwhere(detected.box_mask)[:, ::-1] + detected.box[:2]
        squared_distances = np.square(mask_pixels - (x, y)).sum(axis=1)
        distances.append(squared_distances.min())
        pixels.append(mask_pixels[squared_distances.argmin()])
    nearest_x, nearest_y = pixels[np.argmin(distances)]
    raise UserError(
        f"No object contains the pixel at={x},{y}. The nearest pixel of an object is "
        f"{nearest_x},{nearest_y}."
    )


def _is_same_object(first: Rle, second: Rle) -> bool:
    intersection = coco_mask.area(coco_mask.merge([first, second], intersect=True))
    return bool(intersection > MAX_OVERLAP * min(coco_mask.area([first, second])))


def _hash_image_file(image: ImageLike) -> str | None:
    """Returns None for an image in memory, and for a file that `to_image` will report."""
    try:
        return hash_file(to_path(image)) if isinstance(image, str | os.PathLike) else None
    except OSError:
        return None
