"""`ocd evaluate`: computes a model's metrics on a dataset."""

import json
import logging
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from ocd.cli.arguments import get_results_directory, load_model
from ocd.errors import UserError
from ocd.evaluation.request import EvaluationRequest

log = logging.getLogger(__name__)


def run_command(args: Namespace) -> None:
    arguments = {field.name: getattr(args, field.name) for field in fields(EvaluationRequest)}
    request = EvaluationRequest(
        **{name: value for name, value in arguments.items() if value is not None}
    )
    from ocd.runtime import distributed

    output_directory = get_results_directory(args)
    model = load_model(args)
    results = model.run_evaluation(request)
    if not distributed.is_primary_process():
        return
    print(json.dumps(results.summarize_scores()) if args.json else results.format_table())
    try:
        results.save_files(
            output_directory or (model.run or Path()) / "evaluations", args.overwrite
        )
    except (OSError, UserError) as error:
        if args.out:
            raise
        log.warning("The results are not saved (%s). Give --out.", error)
