"""Reads another method's detections from a COCO results file, or a COCO dataset with scores."""

import json
import logging
import math
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from pycocotools import mask as coco_mask

from ocd.config.validation import require_condition
from ocd.data.sources.coco_segmentation import check_segmentation, encode_segmentation
from ocd.data.sources.image_index import match_names
from ocd.errors import UserError
from ocd.evaluation.detection.ground_truth import ImageTruth, parse_box
from ocd.evaluation.detection.scores import Detection

FORMATS = (
    "Give a COCO results file, which is a list of {image_id, score, bbox and/or segmentation}, or "
    "a COCO dataset with images and scored annotations."
)
IndexById = dict[str, int | None]  # None for a known image that is not in the scored split

log = logging.getLogger(__name__)


class ResultsFile:
    """The constructor parses the JSON, so that a wrong file fails before the dataset is built."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). {FORMATS}") from error
        is_dataset = isinstance(content, dict) and isinstance(content.get("images"), list)
        self._images = content["images"] if is_dataset else None
        self._entries = content.get("annotations") if is_dataset else content
        require_condition(
            isinstance(self._entries, list), f"{path} has no list of detections. {FORMATS}"
        )
        self.has_masks = not self._entries or any(
            isinstance(entry, dict) and entry.get("segmentation") for entry in self._entries
        )

    def parse_detections(
        self, names: Sequence[str], truths: Sequence[ImageTruth], unscored_ids: Sequence[str]
    ) -> list[list[Detection]]:
        """Returns the detections of each image of a split, whose file names are `names`.

        `unscored_ids` may have the ids of images that share the split's annotation file.
        """
        if self._images is None:
            index_by_id: IndexById = dict.fromkeys(unscored_ids)
            index_by_id |= _index_image_ids(names, truths)
        else:
            index_by_id = self._match_images(self._images, names, truths)
        detections: list[list[Detection]] = [[] for _ in names]
        for position, entry in enumerate(self._entries):
            try:
                index = self._find_image_index(entry, index_by_id)
                if index is not None and truths[index].is_annotated:
                    detections[index].append(self._parse_entry(entry, truths[index].size))
            except ValueError as error:
                raise UserError(
                    f"{self.path}: the detection at index {position} is invalid: {error}."
                ) from error
        largest = max((max(d.box) for image in detections for d in image), default=0)
        require_condition(
            not 0 < largest <= 1,
            f"{self.path} has boxes that are normalized to [0, 1]. Give them in pixels.",
        )
        return detections

    def _find_image_index(self, entry: Any, index_by_id: IndexById) -> int | None:
        if not isinstance(entry, dict) or "image_id" not in entry:
            raise ValueError(f"it is {reprlib.repr(entry)}, expected an object with an image_id")
        if (image_id := str(entry["image_id"])) not in index_by_id:
            source = "the dataset" if self._images is None else "the file's images"
            raise ValueError(
                f"its image_id {image_id} is not in {source}, whose ids are like "
                f"{next(iter(index_by_id))}. Check the ids, --data and --split"
            )
        return index_by_id[image_id]

    def _parse_entry(self, entry: dict[str, Any], size: tuple[int, int]) -> Detection:
        score = entry.get("score")
        if not isinstance(score, int | float) or not -math.inf < score < math.inf:
            raise ValueError(f"its score is {reprlib.repr(score)}, expected a finite number")
        if not self.has_masks:
            return Detection(score, parse_box(entry.get("bbox")), None)
        if not entry.get("segmentation"):
            raise ValueError("it has no segmentation, although others have. Give all or none")
        check_segmentation(entry, *size, official=False)
        mask = encode_segmentation(entry["segmentation"], *size)
        box = parse_box(entry["bbox"]) if entry.get("bbox") else coco_mask.toBbox(mask).tolist()
        return Detection(score, box, mask)

    def _match_images(
        self, images: list[Any], names: Sequence[str], truths: Sequence[ImageTruth]
    ) -> IndexById:
        """Matches by `file_name`, which may have more leading directories than the split's name."""
        require_condition(
            all(isinstance(i, dict) and isinstance(i.get("file_name"), str) for i in images)
            and len({str(image["id"]) for image in images if "id" in image}) == len(images),
            f"{self.path} must give each of its images a file_name and a unique id.",
        )
        paths = match_names([i["file_name"] for i in images], Path(), list(map(Path, names)))
        candidates = defaultdict(list)
        for image in images:
            candidates[paths.get(image["file_name"])].append(image)
        unknown = [image["file_name"] for image in candidates[None]]
        if missing := [name for name in names if not candidates[Path(name)]]:
            hint = f" It lists {unknown[0]}, which is not in the split." if unknown else ""
            raise UserError(
                f"{self.path} does not list {len(missing)} of the split's {len(names)} images, "
                f"such as {missing[0]}.{hint} Run the method on every image, or check --data and "
                "--split."
            )
        if unknown:
            log.warning(
                "Warning: %d images of %s, such as %s, are not in the split and are not scored.",
                *(len(unknown), self.path, unknown[0]),
            )
        index_by_id: IndexById = {str(image["id"]): None for image in images}
        for index, (name, truth) in enumerate(zip(names, truths, strict=True)):
            index_by_id[str(self._select_image(candidates[Path(name)], name, truth)["id"])] = index
        return index_by_id

    def _select_image(
        self, candidates: list[dict[str, Any]], name: str, truth: ImageTruth
    ) -> dict[str, Any]:
        image, *others = [i for i in candidates if i["file_name"] == name] or candidates
        if others:
            raise UserError(
                f"{self.path} lists both {image['file_name']} and {others[0]['file_name']} for the "
                f"split's {name}. Run the method on that split's directory alone."
            )
        height, width = truth.size
        listed_size = image.get("width") or width, image.get("height") or height
        require_condition(
            not truth.is_annotated or listed_size == (width, height),
            f"{self.path} gives {name} the size {listed_size[0]} x {listed_size[1]}, expected "
            f"{width} x {height}. Give the detections at the image's original size.",
        )
        return image


def _index_image_ids(names: Sequence[str], truths: Sequence[ImageTruth]) -> IndexById:
    """Without a COCO file, an image's id is its name, or its name without a suffix if unique."""
    if truths[0].image_id is not None:
        return {str(truth.image_id): index for index, truth in enumerate(truths)}
    indices_by_stem = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_stem[str(PurePosixPath(name).with_suffix(""))].append(index)
    stems = {stem: indices[0] for stem, indices in indices_by_stem.items() if len(indices) == 1}
    return {**stems, **{name: index for index, name in enumerate(names)}}
