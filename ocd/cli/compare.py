"""`ocd compare`: prints the metrics and the config differences of runs."""

import logging
from argparse import Namespace

from ocd.config.validation import require_condition
from ocd.evaluation.comparison.table import compare

log = logging.getLogger(__name__)


def run_command(args: Namespace) -> None:
    require_condition(bool(args.out or not args.images), "--images is for the page. Add --out=DIR.")
    comparison = compare(args.runs, step=args.step, metrics=args.metrics)
    print(comparison.format_table(args.format), flush=True)
    if args.out:
        from ocd.cli.compare_page import write_page

        log.info("Wrote %s", write_page(comparison, args))
