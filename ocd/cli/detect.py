"""`ocd detect`: writes the objects of image files as COCO JSON and Parquet, with overlays."""

import logging
import os
from argparse import Namespace
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

import ocd
from ocd.cli.arguments import get_encode_options, load_model
from ocd.cli.segment import MAX_JPEG_SIZE
from ocd.config.validation import check_range, require_condition
from ocd.data.images import ANNOTATIONS_NAME
from ocd.inference.categories import CONFIDENT_SCORE
from ocd.inference.detected_object import DetectedObject
from ocd.masks.rle import encode_rle
from ocd.outputs.coco_writer import iterate_image_records, open_coco_writer
from ocd.outputs.crops import CROPS_NAME, CropDirectory
from ocd.outputs.directory import REMEDY, OutputConflictError, OutputDirectory
from ocd.outputs.hashing import hash_file
from ocd.outputs.images import convert_to_srgb, serialize_image
from ocd.outputs.locations import get_relative_location, make_portable_location
from ocd.outputs.naming import assign_output_names
from ocd.outputs.object_table import TABLE_NAME, ModelRecord, ObjectTable, Row, open_table_writer
from ocd.storage import normalize_path
from ocd.visualization.objects import render_box_overlay, render_cutout, render_thumbnail

OVERLAY_TEMPLATE = "overlays/{}.jpg"
# The two collection files have this source whatever their images are, so that images can be added.
# `_check_images_are_kept` refuses to replace those of other images.
COLLECTION_SOURCE = "collection"

ImageResult = tuple[dict[str, Any], list[Row]]  # an entry of COCO's `images`, and its objects

log = logging.getLogger(__name__)


def run_command(args: Namespace) -> None:
    check_range("--min_score", args.min_score, 0, 1)
    names = assign_output_names(args.images)
    from ocd.cli.image_files import process_image_files
    from ocd.runtime import distributed

    outputs = OutputDirectory(args.out, "detect", args.overwrite, inputs=names)
    outputs.reserve_names(dict.fromkeys([ANNOTATIONS_NAME, TABLE_NAME], COLLECTION_SOURCE))
    if not args.overwrite:
        _check_images_are_kept(args.out, names)
    crops = CropDirectory(args.out, names, args.overwrite)
    if args.crops:
        crops.check_conflicts()

    model, options = load_model(args), get_encode_options(args)
    require_condition(
        distributed.get_process_count() == 1,
        f"ocd detect writes one {ANNOTATIONS_NAME}, so it runs in one process, not in "
        f"{distributed.get_process_count()}. Unset OCD_CLUSTER and OCD_COORDINATOR. To divide the "
        "work, give each host its own images and --out.",
    )
    model.resolve_masking(**options)  # raises for an invalid option, before any file is written
    model_record = _make_model_record(model, args)
    image_directory = _find_image_directory(args.images)
    if args.crops:
        outputs.reserve_names({}, [CROPS_NAME])

    def process_image(path: Path, image: Image.Image) -> ImageResult:
        objects = [o for o in model.detect(image, **options) if o.score >= args.min_score]
        image = convert_to_srgb(image, image.info.get("icc_profile"))
        outputs.write_file(OVERLAY_TEMPLATE.format(names[path]), _encode_overlay(image, objects))
        rows = [_make_row(image, detected) for detected in objects]
        if args.crops:
            cutouts = (serialize_image(render_cutout(image, detected)) for detected in objects)
            for row, crop_name in zip(rows, crops.write_crops(path, cutouts), strict=True):
                row["crop"] = crop_name
        file_name = path.relative_to(image_directory).as_posix()
        record = {"file_name": file_name, "width": image.width, "height": image.height}
        return record | {"sha256": hash_file(path)}, rows

    with process_image_files(names, process_image, outputs, [OVERLAY_TEMPLATE]) as results:
        if first_results := list(islice(results, 1)):  # if no image is readable, nothing changes
            _write_collection(outputs, chain(first_results, results), image_directory, model_record)
            crops.remove_stale_crops()


def _write_collection(
    outputs: OutputDirectory,
    results: Iterable[ImageResult],
    image_directory: Path,
    model_record: ModelRecord,
) -> None:
    """Numbers the images and the objects from 1, and streams them to both files."""
    info = {
        "description": "Objects detected by ocd",
        "version": ocd.__version__,
        "image_directory": get_relative_location(image_directory, outputs.path),
    }
    object_count = 0
    with (
        outputs.stage_file(ANNOTATIONS_NAME) as annotations_path,
        outputs.stage_file(TABLE_NAME) as table_path,
        open_coco_writer(annotations_path, info) as coco_writer,
        open_table_writer(table_path, model_record) as table_writer,
    ):
        for image_id, (image, rows) in enumerate(results, start=1):
            for row in rows:
                object_count += 1
                row.update(id=object_count, image_id=image_id)
                row.update(file_name=image["file_name"], image_sha256=image["sha256"])
            coco_writer.add_image({"id": image_id} | image, rows)
            table_writer.add_rows(rows)
    log.info(
        "Wrote %d objects to %s and %s", object_count, outputs.path / ANNOTATIONS_NAME, TABLE_NAME
    )


def _make_row(image: Image.Image, detected: DetectedObject) -> Row:
    return {
        "bbox": [int(value) for value in detected.box],
        "area": int(detected.box_mask.sum()),
        "score": float(detected.score),
        "segmentation": encode_rle(detected.box_mask, detected.box, detected.image_size),
        "embedding": detected.embedding.astype("float32"),
        "crop": None,
        "thumbnail": serialize_image(
            render_thumbnail(image, detected), ".webp", quality=70, method=2
        ),
    }


def _encode_overlay(image: Image.Image, objects: list[DetectedObject]) -> bytes:
    confident_objects = [detected for detected in objects if detected.score >= CONFIDENT_SCORE]
    overlay = render_box_overlay(image, confident_objects or objects[:1])
    overlay.thumbnail((MAX_JPEG_SIZE, MAX_JPEG_SIZE))
    return serialize_image(overlay, ".jpg", quality=90)


def _make_model_record(model: "ocd.Model", args: Namespace) -> ModelRecord:
    return ModelRecord(
        location=make_portable_location(args.model, args.out),
        backbone=args.backbone and make_portable_location(args.backbone, args.out),
        step=int(model.step) if model.run else None,
        precision=model.config.precision,
        fingerprint=model.fingerprint,
        options=get_encode_options(args),
    )


def _find_image_directory(inputs: list[Path]) -> Path:
    """Returns the deepest directory that contains all `inputs`, which are images or directories."""
    paths = [normalize_path(path) for path in inputs]
    return Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))


def _check_images_are_kept(output_directory: Path, paths: Collection[Path]) -> None:
    """Raises `OutputConflictError` if an existing collection has an image outside `paths`."""
    file_names = {}  # by content hash
    if (existing_path := output_directory / ANNOTATIONS_NAME).exists():
        file_names = {i["sha256"]: i["file_name"] for i in iterate_image_records(existing_path)}
    elif (existing_path := output_directory / TABLE_NAME).exists():
        table = ObjectTable(output_directory)
        columns = map(table.iterate_column, ["image_sha256", "file_name"])
        for hashes, names in zip(*columns, strict=True):
            file_names.update(zip(hashes.to_pylist(), names.to_pylist(), strict=True))
    for path in paths if file_names else ():
        with suppress(OSError):  # an unreadable input is reported with the others
            file_names.pop(hash_file(path), None)
    if file_names:
        raise OutputConflictError(
            f"{existing_path} has the objects of {len(file_names)} image(s) that are not among the "
            f"inputs or have changed, such as {min(file_names.values())}. {REMEDY}"
        )
