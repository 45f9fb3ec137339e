"""`ocd edit`: changes the objects of one image."""

import logging
from argparse import Namespace
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ocd.cli.arguments import load_model
from ocd.cli.edit_arguments import BACKGROUND, Edits, SlotSelector
from ocd.config.validation import check_guidance, require_condition
from ocd.data.images import read_image
from ocd.outputs.images import convert_to_srgb, serialize_image

if TYPE_CHECKING:
    from collections.abc import Callable

    from ocd.scene import Scene

LOSSY_SUFFIXES = (".jpg", ".jpeg", ".webp")

log = logging.getLogger(__name__)


def run_command(args: Namespace) -> None:
    edits = Edits(**{field.name: getattr(args, field.name) for field in fields(Edits)})
    edits.check_paths(args.image, args.out)
    from ocd.cli.generation_options import resolve_generation_options
    from ocd.inference.generator import GenerationRequest
    from ocd.outputs.directory import OutputDirectory

    model = load_model(args)
    options = resolve_generation_options(model, args)
    check_guidance(model.config, bool(edits.emphasise and edits.weight))
    source_paths = filter(None, [edits.source, edits.background])
    outputs = OutputDirectory(args.out.parent, "edit", options.overwrite, inputs=source_paths)
    outputs.reserve_names({args.out.name: args.image})

    def encode_file(path: Path) -> "Scene":
        return model.encode(read_image(path), **options.encode_options)

    image = read_image(args.image)
    scene = model.encode(image, **options.encode_options)
    edited = _apply_edits(edits, scene, args.image, encode_file)

    request = GenerationRequest(
        edited, options.get_noise_seed(options.seed), image if args.keep else None
    )
    (generated,) = model.build_generator(options.sampling).generate_images([request])
    generated = convert_to_srgb(generated, image.info.get("icc_profile"))
    save_options = {"quality": 95} if args.out.suffix.lower() in LOSSY_SUFFIXES else {}
    outputs.write_file(args.out.name, serialize_image(generated, args.out.suffix, **save_options))
    absent_slots = np.flatnonzero(~edited.present).tolist()
    log.info("Wrote %s%s", args.out, f", without the slots {absent_slots}" if absent_slots else "")


def _apply_edits(
    edits: Edits, scene: "Scene", path: Path, encode_file: "Callable[[Path], Scene]"
) -> "Scene":
    """Returns `scene`, the encoding of `path`, with `edits` applied."""
    find_slot = partial(_find_slot, scene, path)
    edited = scene
    if edits.extract:
        edited = edited.only(*map(find_slot, [*edits.extract, BACKGROUND]))
    if edits.background:
        source = encode_file(edits.background)
        edited = edited.swap(scene.background, source, source.background)
    if edits.source:
        source = encode_file(edits.source)
        find_source_slot = partial(_find_slot, source, edits.source)
        for selector, source_selector in edits.swap:
            edited = edited.swap(find_slot(selector), source, find_source_slot(source_selector))
        for source_selector in edits.add:
            edited = edited.add(source, find_source_slot(source_selector))
    edited = edited.without(*map(find_slot, edits.remove))
    for selector in edits.emphasise:
        edited = edited.emphasise(find_slot(selector), edits.weight)
    return edited


def _find_slot(scene: "Scene", path: Path, selector: SlotSelector) -> int:
    """Returns the slot index that `selector` refers to in `scene`, the encoding of `path`."""
    if isinstance(selector, int):
        visible_slots = np.flatnonzero(np.bincount(scene.labels.ravel())).tolist()
        require_condition(
            selector in visible_slots,
            f"{path} has no object {selector}. "
            f"Its overlay shows {', '.join(map(str, visible_slots))}.",
        )
        return selector
    index = int(scene.at(*selector) if isinstance(selector, tuple) else scene.background)
    log.info("In %s, %s is object %d", path, selector, index)
    return index
