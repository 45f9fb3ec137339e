"""`ocd encode`: writes slot vectors and soft masks for image files."""

import io
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import ocd
from ocd.cli.arguments import get_encode_options, load_model
from ocd.outputs.naming import assign_output_names


def run_command(args: Namespace) -> None:
    names = assign_output_names(args.images)
    write_slot_arrays(load_model(args), names, args.out, args.overwrite, **get_encode_options(args))


def write_slot_arrays(
    model: "ocd.Model",
    names: dict[Path, str],
    output_directory: Path,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Writes `slots/<name>.npz` for each image.

    `names` maps each image to its output name. `options` are passed to `Model.encode`.
    """
    from ocd.cli.image_files import encode_image_files
    from ocd.outputs.directory import OutputDirectory

    outputs = OutputDirectory(output_directory, "encode", overwrite, inputs=names)
    template = "slots/{}.npz"

    def write_outputs(path: Path, scene: "ocd.Scene") -> None:
        buffer = io.BytesIO()
        np.savez(
            buffer, slots=scene.slots, masks=scene.attention, present=scene.present, size=scene.size
        )
        outputs.write_file(template.format(names[path]), buffer.getvalue())

    with encode_image_files(model, names, write_outputs, outputs, [template], **options) as written:
        list(written)
