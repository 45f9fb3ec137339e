"""`ocd score`: computes the metrics of any method's masks or detections."""

import json
from argparse import Namespace
from pathlib import Path

from ocd.cli.arguments import get_results_directory
from ocd.errors import UserError


def run_command(args: Namespace) -> None:
    metrics = _choose_metrics(args.predicted, args.metrics)
    from ocd.evaluation.detection.external_detections import score_detection_file
    from ocd.evaluation.segmentation.external_masks import score_masks
    from ocd.evaluation.video.external_masks import score_video_masks

    output_directory = get_results_directory(args)
    arguments = args.predicted, args.dataset, args.data, args.masks, args.split
    if metrics == "detection":
        results = score_detection_file(*arguments)
    else:
        results = (score_video_masks if metrics == "video" else score_masks)(*arguments, args.size)
    print(json.dumps(results.summarize_scores()) if args.json else results.format_table())
    if output_directory:
        results.save_files(output_directory, args.overwrite)


def _choose_metrics(path: Path, requested: str | None) -> str:
    """Raises `UserError` unless `path` is the kind of input that the metrics read."""
    metrics = requested or ("detection" if path.suffix.lower() == ".json" else "segmentation")
    if metrics == "detection" and not path.is_file():
        raise UserError(
            f"{path} is not a file. Give the detections as COCO JSON, such as the annotations.json "
            "of `ocd detect`."
        )
    if metrics != "detection" and not path.is_dir():
        raise UserError(f"{path} is not a directory. Give the directory of the masks.")
    return metrics
