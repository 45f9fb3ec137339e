"""`ocd generate`: reconstructs images, generates each slot alone, or generates new scenes."""

from argparse import Namespace

from ocd.cli.arguments import load_model
from ocd.cli.parser import DEFAULT_SCENE_COUNT
from ocd.errors import UserError
from ocd.outputs.naming import assign_output_names


def run_command(args: Namespace) -> None:
    mode = _resolve_mode(args)
    names = assign_output_names(args.images)
    count = DEFAULT_SCENE_COUNT if args.count is None else args.count
    from ocd.cli import generate_modes
    from ocd.cli.generation_options import resolve_generation_options

    model = load_model(args)
    options = resolve_generation_options(model, args)
    if mode == "sample":
        generate_modes.sample_scenes(model, args.out, count, args.data, options)
    elif mode == "compose":
        generate_modes.compose_scenes(model, names, args.out, count, options)
    elif mode == "slots":
        generate_modes.generate_slot_images(model, names, args.out, options)
    else:
        generate_modes.reconstruct_images(model, names, args.out, options)


def _resolve_mode(args: Namespace) -> str:
    """Returns `--mode` or its default, and rejects the flags that do not apply to it."""
    mode = args.mode or ("reconstruct" if args.images else "sample")
    if (mode == "sample") == bool(args.images):
        raise UserError(f"--mode={mode} takes {'no images' if args.images else 'images'}.")
    if args.count is not None and mode not in ("compose", "sample"):
        raise UserError("--count is for --mode=compose and --mode=sample. Leave it out.")
    if args.data and mode != "sample":
        raise UserError("--data is for --mode=sample. Leave it out.")
    if args.slots is not None and mode == "sample":
        raise UserError("A sample has one slot for each concept. Leave out --slots.")
    return mode
