"""The four modes of `ocd generate`."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from itertools import tee
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from ocd.cli.generation_options import GenerationOptions
from ocd.cli.image_files import encode_image_files
from ocd.config.validation import MAX_SEED, check_range, require_condition
from ocd.data.images import read_image
from ocd.inference.generator import GenerationRequest
from ocd.model import Model
from ocd.outputs.directory import OutputDirectory
from ocd.outputs.hashing import hash_arrays, hash_file
from ocd.outputs.images import serialize_image
from ocd.runtime import distributed
from ocd.scene import Scene, make_scene_from_slots, mix
from ocd.storage import hash_json
from ocd.visualization.slot_grid import render_slot_grid, resize_to_tile

MAX_COUNT = 1_000_000
HASHED_DATASET_FILE_COUNT = 64

log = logging.getLogger(__name__)


def reconstruct_images(
    model: Model, names: dict[Path, str], output_directory: Path, options: GenerationOptions
) -> None:
    outputs = OutputDirectory(output_directory, "generate", options.overwrite, inputs=names)
    template = "reconstructions/{}.png"
    seed = options.get_noise_seed(options.seed)
    with encode_image_files(
        model,
        names,
        lambda path, scene: (names[path], scene),
        outputs,
        [template],
        **options.encode_options,
    ) as scenes:
        for_names, for_generation = tee(scenes)
        images = model.build_generator(options.sampling).generate_images(
            GenerationRequest(scene, seed) for _, scene in for_generation
        )
        for (name, _), image in zip(for_names, images, strict=True):
            outputs.write_file(template.format(name), serialize_image(image))


def generate_slot_images(
    model: Model, names: dict[Path, str], output_directory: Path, options: GenerationOptions
) -> None:
    outputs = OutputDirectory(output_directory, "generate", options.overwrite, inputs=names)
    seed = options.get_noise_seed(options.seed)
    slot_count = model.resolve_masking(options.slots).slots
    templates = [f"slot_pictures/{{}}-{index}.png" for index in range(slot_count)]
    templates.append("sheets/{}.png")

    def shrink_image(path: Path, scene: Scene) -> tuple[str, Image.Image, Scene]:
        return names[path], resize_to_tile(read_image(path)), scene

    with encode_image_files(
        model, names, shrink_image, outputs, templates, **options.encode_options
    ) as scenes:
        generator = model.build_generator(options.sampling)
        for name, image_tile, scene in scenes:
            slot_tiles = []
            for template, image in zip(
                templates[:-1], generator.generate_slot_images(scene, seed), strict=True
            ):
                outputs.write_file(template.format(name), serialize_image(image))
                slot_tiles.append(resize_to_tile(image))
            (reconstruction,) = generator.generate_images([GenerationRequest(scene, seed)])
            grid = render_slot_grid(image_tile, scene, reconstruction, slot_tiles)
            outputs.write_file(templates[-1].format(name), serialize_image(grid))


def compose_scenes(
    model: Model,
    names: dict[Path, str],
    output_directory: Path,
    count: int,
    options: GenerationOptions,
) -> None:
    require_condition(
        len(names) > 1, "Composing mixes the slots of several images. Give at least two."
    )
    size = (model.config.data.size,) * 2

    def drop_masks(path: Path, scene: Scene) -> tuple[Path, Scene]:
        return path, make_scene_from_slots(scene.slots, scene.state, size, int(scene.background))

    outputs = OutputDirectory(output_directory, "generate", options.overwrite, inputs=names)
    source = hash_json(list(map(hash_file, names)), options.encode_options)
    seeds = _reserve_new_scenes(model, outputs, "composed", source, count, options)
    with encode_image_files(model, names, drop_masks, **options.encode_options) as scenes:
        scene_by_path = dict(scenes)
    pool = [scene_by_path[path] for path in names]
    _write_new_scenes(model, outputs, lambda seed: mix(pool, seed), seeds, options)


def sample_scenes(
    model: Model, output_directory: Path, count: int, data: str | None, options: GenerationOptions
) -> None:
    outputs = OutputDirectory(output_directory, "generate", options.overwrite)
    source = _hash_training_split(model, data) if data else ""
    seeds = _reserve_new_scenes(model, outputs, "samples", source, count, options)
    model.sample_scene(0, data)  # every host takes part in opening the library, even with no images
    _write_new_scenes(model, outputs, lambda seed: model.sample_scene(seed, data), seeds, options)


def _hash_training_split(model: Model, data: str) -> str:
    """Hashes every file's name and size, and the content of a bounded number of files."""
    from ocd.data.datasets import find_builder, override_data_config  # TFDS is slow to import

    builder = find_builder(override_data_config(model.config.data, None, data, None), "train")
    contents = list(map(hash_file, builder.files[:HASHED_DATASET_FILE_COUNT]))
    return hash_json(builder.compute_fingerprints()[0], contents)


def _reserve_new_scenes(
    model: Model,
    outputs: OutputDirectory,
    subdirectory: str,
    input_hash: str,
    count: int,
    options: GenerationOptions,
) -> dict[str, int]:
    """Reserves this process's slice of `count` images, and returns each name's scene seed.

    The name of a new scene does not identify it, so all that determines the image is its source.
    """
    check_range("count", count, 1, MAX_COUNT)
    weights_hash = hash_arrays(model.build_generator(options.sampling).trainable)
    source = hash_json(input_hash, weights_hash, asdict(options.sampling), options.variation)
    seeds = [
        (options.seed + index) % (MAX_SEED + 1)
        for index in distributed.get_process_slice(range(count))
    ]
    seed_by_name = {f"{subdirectory}/{seed:06}.png": seed for seed in seeds}
    outputs.reserve_names(dict.fromkeys(seed_by_name, source), [subdirectory])
    return seed_by_name


def _write_new_scenes(
    model: Model,
    outputs: OutputDirectory,
    create_scene: Callable[[int], Scene],
    seed_by_name: dict[str, int],
    options: GenerationOptions,
) -> None:
    requests = (
        GenerationRequest(create_scene(seed), options.get_noise_seed(seed))
        for seed in seed_by_name.values()
    )
    images = model.build_generator(options.sampling).generate_images(requests)
    for name, image in zip(tqdm(seed_by_name, unit="image", disable=None), images, strict=True):
        outputs.write_file(name, serialize_image(image))
    log.info("Wrote %d images to %s", len(seed_by_name), outputs.path)
