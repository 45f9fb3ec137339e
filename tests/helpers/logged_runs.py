"""Run directories that have a config, a log and evaluations, but no weights."""

import json

import ocd
from ocd.checkpoints.run_directory import write_config
from ocd.evaluation.results import Results, SeedMetrics


def write_logged_run(directory, fg_ari=30.0, changes=None, *, steps=(100, 200), data="a" * 16):
    """The last step has the score `fg_ari`, and earlier ones 10 less. A step takes 0.3 s."""
    config = ocd.preset("photos", {"data.dir": "/data/coco", "batch_size": 6} | (changes or {}))
    write_config(directory, config)
    origin = directory / f"checkpoints/{steps[-1]}/origin/metadata"
    origin.parent.mkdir(parents=True)
    origin.write_text(json.dumps({"data": {"fingerprint": data}, "frozen": {}}))
    with (directory / "metrics.jsonl").open("w") as file:
        for step in steps:
            score = fg_ari - 10 * (step != steps[-1])
            record = {"step": step, "loss": 0.5, "images_per_second": 20.0, "val/fg_ari": score}
            print(json.dumps(record | {"val/generated_fg_ari": score / 2}), file=file)
    return directory


def save_evaluation(run, fg_ari, seed=0, **changes):
    protocol = {"model": run.name, "step": 200, "dataset": "coco", "split": "val", "images": 1}
    protocol |= {"data_fingerprint": "b" * 16, "held_out": True, "excluded_images": 0} | changes
    results = Results(protocol, ["0.jpg"], {seed: SeedMetrics([{"fg_ari": fg_ari}])})
    results.save_files(run / "evaluations")
