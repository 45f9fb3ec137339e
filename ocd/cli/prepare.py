"""`ocd prepare`: builds the dataset and the caches ahead of a run."""

from argparse import Namespace

from ocd.cli.arguments import load_config


def run_command(args: Namespace) -> None:
    _, config = load_config(args)
    from ocd.runtime.startup import initialize_jax
    from ocd.training.inputs import prepare_inputs

    initialize_jax()
    prepare_inputs(config, args.trust_code)
