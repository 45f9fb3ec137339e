"""Writes report.html, a self-contained page with a run's metrics and diagnostics."""

import base64
import json
from pathlib import Path
from typing import Any

import jinja2
from ml_collections import ConfigDict
from PIL import Image

from ocd.config.defaults import flatten_config
from ocd.evaluation.diagnostics import list_training_problems
from ocd.evaluation.evaluator import Evaluation
from ocd.evaluation.segmentation.protocol import TITLES
from ocd.method.components import get_decoder_traits
from ocd.outputs.images import serialize_image
from ocd.outputs.redaction import redact_paths
from ocd.storage import write_atomically
from ocd.training import charts
from ocd.training.metrics_log import LogRecord

LOSS_TERM_PREFIX = "loss/"
DIAGNOSTIC_CHARTS = {
    "FG-ARI, held out": {"attention": "val/fg_ari", "generated": "val/generated_fg_ari"},
    "mBO, held out": {"attention": "val/mbo_instance", "generated": "val/generated_mbo_instance"},
    "Denoising error, held out": {
        "own slots": "val/error",
        "another image's slots": "val/error_other_slots",
    },
    "Δ: error with matched less mismatched slots": {
        "training, hard negatives": "delta",
        "held out, another image's slots": "val/delta",
    },
    "Cross-attention weight on the registers": {"weight": "val/register_mass"},
    "Slots in use per image": {"slots": "val/slots_in_use"},
    "Attention entropy (1 is uniform)": {"entropy": "val/attention_entropy"},
}


def _encode_data_url(image: Image.Image) -> str:
    content = serialize_image(image, ".jpg", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ocd.training", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.filters["data_url"] = _encode_data_url


def write_report(
    workdir: Path,
    config: ConfigDict,
    records: list[LogRecord],
    latest_evaluation: tuple[int, Evaluation] | None,
    running: bool,
) -> list[str]:
    """Writes report.html, and returns the training problems that it lists.

    `latest_evaluation` is the step of the last evaluation, and its result.
    """
    evaluated_at, evaluation = latest_evaluation or (0, None)
    problems = []
    if evaluation and evaluated_at:
        untrained_mbo = records[0].get("val/mbo_instance") if records else None
        pretrained = get_decoder_traits(config).is_pretrained
        problems = list_training_problems(evaluation.means, untrained_mbo, pretrained)
    page = TEMPLATES.get_template("report.html.jinja").render(
        name=workdir.name,
        step=records[-1]["step"] if records else 0,
        steps=config.steps,
        config=config,
        running=running,
        evaluated_at=evaluated_at,
        evaluation=evaluation,
        problems=problems,
        charts=[
            chart
            for title, keys in (_list_loss_charts(records) | DIAGNOSTIC_CHARTS).items()
            if (chart := charts.make_chart(title, records, keys))
        ],
        plot=charts,
        titles=TITLES,
        settings={
            key: json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
            for key, value in redact_config(config).items()
        },
    )
    write_atomically(workdir / "report.html", page)
    return problems


def redact_config(config: ConfigDict) -> dict[str, Any]:
    """Returns the values of `config` by dotted key, without absolute paths."""
    return {
        key: redact_paths(value.to_dict() if isinstance(value, ConfigDict) else value)
        for key, value in flatten_config(config)
    }


def _list_loss_charts(records: list[LogRecord]) -> dict[str, dict[str, str]]:
    """Returns a chart of the total loss and, if it has several terms, one of each term."""
    keys = sorted({key for record in records for key in record if key.startswith(LOSS_TERM_PREFIX)})
    return {"Training loss": {"loss": "loss"}} | {
        f"Loss term, unweighted: {key.removeprefix(LOSS_TERM_PREFIX)}": {key: key}
        for key in keys
        if len(keys) > 1
    }
