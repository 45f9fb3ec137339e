"""The commands and their flags. Nothing here imports JAX, so that `--help` is quick."""

import argparse

import ocd
from ocd.cli.detection_flags import add_detection_flags
from ocd.cli.edit_arguments import parse_slot_selector, parse_swap
from ocd.cli.flag_types import parse_local_path
from ocd.cli.track_flags import add_track_flags
from ocd.config.defaults import DEFAULT_EMPHASIS_WEIGHT
from ocd.config.loading import list_presets
from ocd.config.schema.constants import PRECISIONS

OVERRIDE_PREFIX = "--config."
DEFAULT_SCENE_COUNT = 16
SUMMARIES = {
    "train": "Train a model, or resume its run.",
    "prepare": "Build the dataset and the cache ahead of a run.",
    "evaluate": "Score a model on a dataset.",
    "segment": "Write masks and overlays for images.",
    "encode": "Write slot vectors and soft masks as arrays.",
    "score": "Score any method's masks or detections with the protocol of `ocd evaluate`.",
    "generate": "Reconstruct images from their slots, or generate each slot alone or new scenes.",
    "edit": "Remove, extract, add, swap or emphasise objects, or change the background.",
    "export": "Write a model for PyTorch, and a CODA model in its authors' layout.",
    "compare": "Show the metrics and the config differences of runs, side by side.",
    "detect": "Write scored objects as COCO JSON and Parquet, with overlays.",
    "search": "Find the objects most like the one at a pixel, in the output of `ocd detect`.",
    "track": "Write masks whose ids persist through a video.",
}


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    overrides = []
    other_arguments = []
    remaining = iter(argv)
    for argument in remaining:
        if argument.startswith(OVERRIDE_PREFIX) and argv[0] in ("train", "prepare"):
            key, equals, text = argument.removeprefix(OVERRIDE_PREFIX).partition("=")
            overrides.append((key, text if equals else next(remaining, "")))
        else:
            other_arguments.append(argument)
    return _build_parser().parse_args(other_arguments, argparse.Namespace(overrides=overrides))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ocd", description=ocd.__doc__)
    parser.add_argument("--version", action="version", version=f"ocd {ocd.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = [
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in SUMMARIES.items()
    ]
    train, prepare, evaluate, segment, encode, score, generate, edit, export, compare = parsers[:10]
    detect, search, track = parsers[10:]
    for command in (train, prepare):
        command.add_argument(
            "--config",
            required=True,
            metavar="NAME[:VARIANT]",
            help=f"a .py file, or a preset: {', '.join(list_presets())}",
        )
        command.add_argument(
            "--workdir", help="the run directory, or gs://... (default: runs/<preset>)"
        )
        _add_trust_flag(command)
        command.epilog = "--config.KEY=VALUE changes a key, as in --config.data.dir=photos."
    for command in (evaluate, segment, encode, generate, edit, export, detect, track):
        _add_model_flags(command)
    for command in (evaluate, segment, encode, generate, edit, detect, track):
        command.add_argument(
            "--seed", type=int, default=0, help="the seed of the initial slots and of sampling"
        )
    for command in (segment, encode, generate, detect):
        optional = command is generate
        command.add_argument(
            "images",
            metavar="IMAGE_OR_FOLDER",
            nargs="*" if optional else "+",
            type=parse_local_path,
            help="image files or directories" + ("; none for --mode=sample" if optional else ""),
        )
        command.add_argument(
            "--out", required=True, type=parse_local_path, help="the directory to write into"
        )
    for command in (segment, encode, evaluate, detect, track):
        _add_mask_flags(command)
    for command in (generate, edit):
        command.add_argument("--slots", type=int, help="the number of slots (default: as trained)")
    _add_metric_flags(evaluate, score)
    generate.add_argument(
        "--mode",
        choices=["reconstruct", "slots", "compose", "sample"],
        help="what to generate (default: reconstruct the images or, with none, sample from the "
        "concept library)",
    )
    generate.add_argument(
        "--count", type=int, help=f"the number of new scenes (default: {DEFAULT_SCENE_COUNT})"
    )
    generate.add_argument("--data", help="a dataset's directory, to make the concept library from")
    _add_edit_flags(edit)
    export.add_argument(
        "--out", required=True, type=parse_local_path, help="the directory to write"
    )
    export.add_argument(
        "--merged_unet", action="store_true", help="add the complete finetuned UNet, for diffusers"
    )
    for command in (evaluate, generate, edit):
        command.add_argument(
            "--guidance",
            type=float,
            help="the guidance scale; 1 is no guidance (default: the config's)",
        )
        command.add_argument("--sampler", help="ddpm, ddim or dpm_solver (default: the config's)")
        command.add_argument(
            "--steps", type=int, help="the number of sampler steps (default: the config's)"
        )
    for command in (generate, edit):
        command.add_argument(
            "--variation",
            type=int,
            default=0,
            help="an offset to the noise seed, for another image of the same slots",
        )
    _add_compare_flags(compare)
    add_detection_flags(detect, search)
    add_track_flags(track)
    for command in (command for command in parsers if command not in (train, prepare)):
        command.add_argument(
            "--overwrite",
            action="store_true",
            help="replace existing output files, even if modified or written from other inputs",
        )
    return parser


def _add_model_flags(command: argparse.ArgumentParser) -> None:
    """Adds MODEL and the flags that `arguments.load_model` reads."""
    command.add_argument(
        "model", metavar="MODEL", help="a run, export or CODA directory, or hf://..."
    )
    command.add_argument(
        "--backbone", help="the location of the pretrained backbone, if it has moved"
    )
    command.add_argument(
        "--base", help="the location of Stable Diffusion or the VAE, if it has moved"
    )
    command.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="the compute type; auto is bfloat16 on accelerators (default: as trained; float32 "
        "for the CODA authors' checkpoints)",
    )
    command.add_argument(
        "--step", type=int, help="the step of one of a run's checkpoints (default: the latest)"
    )
    _add_trust_flag(command)


def _add_trust_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust_code",
        action="store_true",
        help="import the modules that a stored config names, which runs their code",
    )


def _add_mask_flags(command: argparse.ArgumentParser) -> None:
    def parse_slot_count(text: str) -> int | str:
        return text if text == "auto" else int(text)

    command.add_argument(
        "--slots",
        type=parse_slot_count,
        help="the number of slots, or auto to choose it per image (default: as trained)",
    )
    command.add_argument(
        "--resolution",
        type=int,
        help="the short side of the model's input, in pixels (default: the config's)",
    )
    command.add_argument(
        "--refine",
        action=argparse.BooleanOptionalAction,
        help="fit the masks to the image's edges (default: the config's)",
    )


def _add_metric_flags(evaluate: argparse.ArgumentParser, score: argparse.ArgumentParser) -> None:
    score.add_argument(
        "predicted",
        metavar="MASK_DIR_OR_FILE",
        type=parse_local_path,
        help="a directory with one PNG for each image, or a COCO JSON file of detections",
    )
    score.add_argument(
        "--metrics",
        choices=["segmentation", "detection", "video"],
        help="the metrics (default: detection for a .json file, else segmentation)",
    )
    score.add_argument(
        "--size",
        type=int,
        default=512,
        help="the size in pixels at which masks are scored (default: %(default)d)",
    )
    for command in (evaluate, score):
        command.add_argument(
            "--dataset", help="auto, synthetic, folder, or a dataset such as coco or voc"
        )
        command.add_argument("--data", help="the dataset's directory")
        command.add_argument(
            "--masks", help="the ground-truth masks of a plain directory of images"
        )
        command.add_argument(
            "--split", help="val, train, test or all (default: val, or all of a new directory)"
        )
        command.add_argument("--json", action="store_true", help="print one JSON object")
        default = " (default: evaluations/, in the run)" if command is evaluate else ""
        command.add_argument("--out", help=f"a directory for the JSON and the CSV{default}")
    evaluate.add_argument(
        "--baselines",
        action=argparse.BooleanOptionalAction,
        help="also score clusters of a frozen backbone's features (default: yes)",
    )
    string_flags = {
        "--metrics": "segmentation (default), detection, video, properties, reconstruction, "
        "generation or its parts composed, single_slot and sampled; several with commas",
        "--probe": "grouped (default), which splits by video, or coda, as in the authors' code",
        "--networks": "the feature networks: any of dinov2, inception and lpips, or none "
        "(default: those that can be loaded)",
        "--dinov2": "a hub id or a directory (default: facebook/dinov2-small)",
        "--inception_weights": "a local copy of torch-fidelity's file",
        "--lpips_weights": "a local copy of torchvision's AlexNet",
    }
    integer_flags = {
        "--seeds": "the number of seeds, from --seed on (default: 1; CODA reports 5)",
        "--images": "the maximum number of images of each set, as a fixed random sample; with "
        "video, of whole videos, and at least one",
        "--batch_size": "the batch size over all devices; it does not change the metrics",
        "--fid_size": "larger images are scaled to this size for the set metrics (default: 256)",
    }
    for flag, summary in (string_flags | integer_flags).items():
        evaluate.add_argument(flag, type=int if flag in integer_flags else str, help=summary)


def _add_compare_flags(compare: argparse.ArgumentParser) -> None:
    compare.add_argument("runs", metavar="RUN", nargs="+", help="run directories, or gs://...")
    compare.add_argument(
        "--step", type=int, help="the step to compare (default: each run's latest scored step)"
    )
    compare.add_argument(
        "--metrics", help="metric keys with commas, or all (default: the main ones)"
    )
    formats = compare.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=["text", "json", "csv", "latex"],
        default="text",
        help="the format of the table (default: %(default)s)",
    )
    formats.add_argument(
        "--json", dest="format", action="store_const", const="json", help="print one JSON object"
    )
    compare.add_argument(
        "--out", type=parse_local_path, help="a directory for a page of curves and masks"
    )
    compare.add_argument(
        "--images",
        metavar="IMAGE_OR_FOLDER",
        nargs="+",
        default=[],
        type=parse_local_path,
        help="the images of the page's masks (default: validation images of the first run)",
    )
    _add_trust_flag(compare)


def _add_edit_flags(edit: argparse.ArgumentParser) -> None:
    edit.add_argument("image", metavar="IMAGE", type=parse_local_path, help="the image to edit")
    edit.add_argument("--out", required=True, type=parse_local_path, help="the image to write")
    group = edit.add_argument_group(
        "edits",
        "An OBJECT is its number on the overlay that `ocd segment` writes with the same --seed "
        "and --slots, a pixel as X,Y, or 'background'. Edits can be combined and repeated.",
    )
    for flag, summary in {
        "--remove": "remove the object",
        "--extract": "keep only the object and the background",
        "--add": "add the object from the --from image",
        "--emphasise": "apply extra guidance to the object's region",
    }.items():
        group.add_argument(
            flag,
            type=parse_slot_selector,
            action="append",
            default=[],
            metavar="OBJECT",
            help=summary,
        )
    group.add_argument(
        "--swap",
        type=parse_swap,
        action="append",
        default=[],
        metavar="OBJECT:OBJECT",
        help="replace the first object by the second, which is in the --from image",
    )
    group.add_argument(
        "--from",
        dest="source",
        type=parse_local_path,
        metavar="IMAGE",
        help="the source image for --add and --swap",
    )
    group.add_argument(
        "--background",
        type=parse_local_path,
        metavar="IMAGE",
        help="use the background of this image",
    )
    group.add_argument(
        "--weight",
        type=float,
        default=DEFAULT_EMPHASIS_WEIGHT,
        help="the guidance weight of --emphasise (default: %(default)g)",
    )
    group.add_argument("--keep", action="store_true", help="keep the pixels outside the edits")
