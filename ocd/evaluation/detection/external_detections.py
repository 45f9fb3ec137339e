"""`ocd score FILE`: scores any method's detections with the protocol of `ocd evaluate`."""

import json
from pathlib import Path

from ocd.evaluation.detection.ground_truth import find_annotation_file, load_image_truths
from ocd.evaluation.detection.results_file import ResultsFile
from ocd.evaluation.detection.scores import require_objects, score_detections
from ocd.evaluation.results import Results
from ocd.evaluation.splits import describe_split, open_split
from ocd.outputs.hashing import hash_file


def score_detection_file(
    path: Path, name: str | None, root: str | None, masks: str | None, split: str | None
) -> Results:
    results_file = ResultsFile(path)
    builder, dataset = open_split(name, root, masks, split)
    names = dataset.list_image_names()
    truths = load_image_truths(builder, dataset, range(len(names)))
    require_objects(truths)
    annotation_file = find_annotation_file(builder)
    images = json.loads(annotation_file.read_bytes())["images"] if annotation_file else []
    detections = results_file.parse_detections(names, truths, [str(i["id"]) for i in images])
    protocol = {
        "detections": path.name,
        "detections_fingerprint": hash_file(path),
        "metrics": ["detection"],
        **describe_split(builder, dataset),
    }
    metrics = score_detections(truths, detections, results_file.has_masks)
    return Results(protocol, names, {0: metrics})
