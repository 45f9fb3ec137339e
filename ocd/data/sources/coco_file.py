"""Parses an annotation file in COCO's instances format, and validates its segmentations."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ocd.data.file_stats import get_file_stat
from ocd.data.sources.coco_segmentation import Annotation, check_segmentation
from ocd.errors import UserError
from ocd.storage import get_local_cache_directory, hash_json, write_atomically

VERSION = 2  # raise it when the summary or the records change
MIN_CACHED_BYTES = 500_000
MAX_INSTANCE_COUNT = 65_535  # of one image, since masks are stored as uint16
OFFICIAL_URL = re.compile(r"https?://(images\.cocodataset|mscoco)\.org/")
OFFICIAL_DESCRIPTION = re.compile(r"COCO 20\d\d Dataset")
OFFICIAL_FILE_NAME = re.compile(r"(COCO_[a-z]+2014_)?\d{12}\.jpg")


class NotCocoFormatError(UserError):
    """The file is valid JSON, but has no list of images."""


@dataclass(frozen=True)
class ImageEntry:
    file_name: str
    height: int  # 0 if unspecified: Label Studio writes null for an image without annotations
    width: int
    annotations: list[Annotation] = field(default_factory=list)


@dataclass(frozen=True)
class CocoFile:
    entries: list[ImageEntry]
    official: bool  # COCO's own annotations, or a subset of them
    unlisted_count: int  # of the images that have annotations but no entry
    image_directory: str  # relative to the file, if `ocd detect` wrote it; otherwise empty


@dataclass(frozen=True)
class Summary:
    """What a builder must know about an annotation file before the build."""

    file_names: list[str]
    official: bool
    unlisted_count: int
    mask_error: str  # why the file cannot be scored against; empty if it can
    image_directory: str = ""  # as in `CocoFile`


def read_coco_file(path: Path) -> CocoFile:
    """Returns the images of `path` with their annotations, without those that mark a crowd."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not isinstance(content.get("images"), list):
            raise NotCocoFormatError(f"{path} has no 'images' list. Export it in COCO format.")
        entries = {str(image["id"]): _parse_image(image) for image in content["images"]}
        if len(entries) < len(content["images"]):
            raise ValueError("two images have one id")
        official, unlisted_ids = _is_official(content), set()
        for index, annotation in enumerate(content.get("annotations") or []):
            if (image_id := str(annotation["image_id"])) not in entries:
                unlisted_ids.add(image_id)
            elif not is_crowd_annotation(annotation, official):
                entries[image_id].annotations.append(_parse_annotation(annotation, index))
    except NotCocoFormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path} is not a COCO instances file ({type(error).__name__}: {error}). Download or "
            "export it again."
        ) from error
    if not entries:
        raise UserError(f"{path} lists no images. Download or export it again.")
    info = content.get("info")
    image_directory = info.get("image_directory") if isinstance(info, dict) else None
    return CocoFile(list(entries.values()), official, len(unlisted_ids), str(image_directory or ""))


def get_summary(path: Path) -> Summary:
    """Returns the summary of `path`. A large file's is cached, so a run does not parse it again."""
    if (file_stat := get_file_stat(path)) is None or file_stat.size < MIN_CACHED_BYTES:
        return _compute_summary(path)
    key = hash_json(VERSION, [f.name for f in fields(Summary)], str(path.resolve()), file_stat)
    cache_path = get_local_cache_directory() / "annotations" / f"{key}.json"
    with suppress(FileNotFoundError, ValueError):  # missing or truncated
        return Summary(**json.loads(cache_path.read_bytes()))
    summary = _compute_summary(path)
    write_atomically(cache_path, json.dumps(asdict(summary)))
    return summary


def _compute_summary(path: Path) -> Summary:
    file = read_coco_file(path)
    file_names = [entry.file_name for entry in file.entries]
    mask_error = _find_mask_error(file, path)
    return Summary(file_names, file.official, file.unlisted_count, mask_error, file.image_directory)


def _parse_image(image: dict[str, Any]) -> ImageEntry:
    if not isinstance(file_name := image["file_name"], str):
        raise TypeError(f"image {image['id']} has the file_name {file_name!r}")
    return ImageEntry(file_name, int(image["height"] or 0), int(image["width"] or 0))


def _parse_annotation(annotation: dict[str, Any], index: int) -> Annotation:
    return {
        "id": annotation.get("id", f"at index {index}"),
        "category_id": int(annotation["category_id"]),
        "segmentation": annotation.get("segmentation"),
        "area": annotation.get("area"),
    }


def _is_official(content: dict[str, Any]) -> bool:
    """Converters often copy COCO's `info`, so the description alone does not decide."""
    images, info = content["images"], content.get("info")
    if all(OFFICIAL_URL.match(str(image.get("coco_url"))) for image in images):
        return True
    return (
        isinstance(info, dict)
        and bool(OFFICIAL_DESCRIPTION.fullmatch(str(info.get("description"))))
        and all(OFFICIAL_FILE_NAME.fullmatch(image["file_name"]) for image in images)
    )


def is_crowd_annotation(annotation: dict[str, Any], official: bool) -> bool:
    """Labelling tools such as CVAT set `iscrowd` on every RLE, although it is one instance."""
    if not official and isinstance(annotation.get("segmentation"), dict):
        return False
    return bool(int(annotation.get("iscrowd") or 0))


def _find_mask_error(file: CocoFile, path: Path) -> str:
    for entry in file.entries:
        if (count := len(entry.annotations)) > MAX_INSTANCE_COUNT:
            return (
                f"{path} has {count} annotations for {entry.file_name}, but an image may have at "
                f"most {MAX_INSTANCE_COUNT}. Split the image into tiles."
            )
        for annotation in entry.annotations:
            try:
                check_segmentation(annotation, entry.height, entry.width, file.official)
            except ValueError as error:
                return (
                    f"{path}: annotation {annotation['id']} of {entry.file_name} has no valid "
                    f"mask: {error}. Scoring needs a polygon or an RLE for every annotation: "
                    "correct or remove it, or export the masks."
                )
    return ""
