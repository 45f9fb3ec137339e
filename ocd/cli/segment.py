"""`ocd segment`: writes masks and overlays for image files."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import ocd
from ocd.cli.arguments import get_encode_options, load_model
from ocd.data.images import read_image
from ocd.outputs.images import serialize_image
from ocd.outputs.naming import assign_output_names

MAX_JPEG_SIZE = 65_500


def run_command(args: Namespace) -> None:
    names = assign_output_names(args.images)
    segment_images(load_model(args), names, args.out, args.overwrite, **get_encode_options(args))


def segment_images(
    model: "ocd.Model",
    names: dict[Path, str],
    output_directory: Path,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Writes `masks/<name>.png` and `overlays/<name>.jpg` for each image.

    `names` maps each image to its output name. `options` are passed to `Model.encode`.
    """
    from ocd.cli.image_files import encode_image_files
    from ocd.outputs.directory import OutputDirectory
    from ocd.visualization.overlays import render_numbered_overlay, render_palette_image

    outputs = OutputDirectory(output_directory, "segment", overwrite, inputs=names)
    mask_template, overlay_template = templates = "masks/{}.png", "overlays/{}.jpg"

    def write_outputs(path: Path, scene: "ocd.Scene") -> None:
        image = read_image(path)  # first, as it reserves the memory for all full-size arrays
        name = names[path]
        outputs.write_file(
            mask_template.format(name), serialize_image(render_palette_image(scene.labels))
        )
        overlay = render_numbered_overlay(image, scene.labels)
        overlay.thumbnail((MAX_JPEG_SIZE, MAX_JPEG_SIZE))
        outputs.write_file(
            overlay_template.format(name), serialize_image(overlay, ".jpg", quality=90)
        )

    with encode_image_files(model, names, write_outputs, outputs, templates, **options) as written:
        list(written)  # consuming the iterator encodes the images and writes the files
