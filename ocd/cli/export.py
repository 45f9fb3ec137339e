"""`ocd export`: writes a model for PyTorch."""

from argparse import Namespace

from ocd.cli.arguments import load_model


def run_command(args: Namespace) -> None:
    load_model(args).export(args.out, args.merged_unet, args.overwrite)
    print(args.out.absolute())
