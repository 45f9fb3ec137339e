"""`ocd search`: lists the objects most like the one at a pixel, and writes a page of them."""

import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

import ocd
from ocd.cli.arguments import load_model
from ocd.cli.search_page import render_page
from ocd.config.validation import check_integer
from ocd.data.images import read_image
from ocd.errors import UserError
from ocd.inference.search import MAX_RESULT_COUNT, ObjectIndex, SearchResult, check_pixel
from ocd.outputs.directory import OutputDirectory
from ocd.outputs.hashing import hash_file
from ocd.outputs.locations import resolve_portable_location
from ocd.outputs.object_table import ModelRecord
from ocd.storage import escape_path, hash_json, to_path

PAGE_DIRECTORY = "searches"
MAX_STEM_LENGTH = 40  # characters of up to four bytes, in a file name of at most 255

log = logging.getLogger(__name__)


def run_command(args: Namespace) -> None:
    check_integer("--count", args.count, 1, MAX_RESULT_COUNT)
    if not args.image.is_file():
        raise UserError(f"{args.image} does not exist, or is a directory. Give one image.")
    image = read_image(args.image)
    check_pixel(args.at, (image.height, image.width))
    index = ObjectIndex(args.directory)

    source = hash_json(hash_file(args.image), args.at)
    page_path = _choose_page_path(args, source)
    outputs = OutputDirectory(page_path.parent, "search", args.overwrite, inputs=[args.image])
    outputs.reserve_names({page_path.name: source})

    model = None if index.has_image(args.image) else _load_recorded_model(index.model_record, args)
    result = index.search(args.image, args.at, args.count, model)
    page = render_page(index, result, image, args.image.name, args.at)
    report: dict[str, Any] = _describe_result(result) | {"page": str(page_path)}
    try:
        outputs.write_file(page_path.name, page.encode(errors="backslashreplace"))
        log.info("Wrote %s", escape_path(page_path))
    except OSError as error:
        if args.out:
            raise
        log.warning("The page is not saved (%s). Give --out.", error)
        report["page"] = None
    print(json.dumps(report) if args.json else _format_results(report["results"]))


def _choose_page_path(args: Namespace, source: str) -> Path:
    """Names the page after its query, unless `--out` is an HTML file."""
    if args.out and args.out.suffix.lower() == ".html":
        return args.out
    x, y = args.at
    file_name = f"{args.image.stem[:MAX_STEM_LENGTH]}-{x}-{y}-{source[:8]}.html"
    return (args.out or args.directory / PAGE_DIRECTORY) / file_name


def _load_recorded_model(record: ModelRecord, args: Namespace) -> "ocd.Model":
    location = args.model or resolve_portable_location(record.location, args.directory)
    backbone = record.backbone and resolve_portable_location(record.backbone, args.directory)
    is_run = "hf://" not in location and (to_path(location) / "checkpoints").is_dir()
    model_args = Namespace(
        model=location,
        backbone=args.backbone or backbone,
        base=None,
        precision=record.precision,
        step=record.step if is_run else None,  # an export has only one step
        trust_code=args.trust_code,
    )
    try:
        return load_model(model_args)
    except UserError as error:
        raise UserError(
            f"{args.image} is not among the images of {args.directory}, so the model that wrote "
            f"that directory is needed. If it has moved, give --model. {error}"
        ) from error


def _describe_result(result: SearchResult) -> dict[str, Any]:
    pairs = zip(result.objects, result.similarities, strict=True)
    return {
        "query": {"bbox": list(map(int, result.query.box)), "score": float(result.query.score)},
        "results": [
            {
                "rank": rank,
                "similarity": similarity,
                "file_name": found.file_name,
                "bbox": found.box,
                "score": found.score,
                "id": found.id,
            }
            for rank, (found, similarity) in enumerate(pairs, start=1)
        ],
    }


def _format_results(results: list[dict[str, Any]]) -> str:
    """Quotes a file name with control characters, which a terminal would interpret."""
    names = [result["file_name"] for result in results]
    names = [name if name.isprintable() else repr(name) for name in names]
    width = max(map(len, ["file name", *names]))
    lines = [f"rank  similarity  {'file name':{width}}  box (x,y,width,height)"]
    for result, name in zip(results, names, strict=True):
        box = ",".join(map(str, result["bbox"]))
        lines.append(f"{result['rank']:4}  {result['similarity']:10.3f}  {name:{width}}  {box}")
    return "\n".join(lines)
