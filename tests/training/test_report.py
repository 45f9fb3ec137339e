import re

import numpy as np
from PIL import Image
from support import make_tiny_config

from ocd.evaluation.evaluator import Evaluation
from ocd.training.report import write_report


def render_report(directory, records=(), evaluation=None, config=None):
    write_report(directory, config or make_tiny_config(), list(records), evaluation, running=False)
    return (directory / "report.html").read_text()


def list_chart_titles(page):
    return re.findall(r"<figcaption><b>(.*?)</b>", page)


def test_report_charts_each_loss_term(tmp_path):
    records = [
        {"step": 0, "loss": 2.0},
        {"step": 1, "loss": 1.0, "loss/denoising": 1.0},
        {"step": 2, "loss": 0.7, "loss/denoising": 0.5, "loss/entropy": 2.0},
    ]
    assert list_chart_titles(render_report(tmp_path, records[:2])) == ["Training loss"]
    assert list_chart_titles(render_report(tmp_path, records)) == [
        "Training loss",
        "Loss term, unweighted: denoising",
        "Loss term, unweighted: entropy",
    ]


def test_report_shows_decoder_scores_of_a_single_image(tmp_path):
    means = {"slots_in_use": 3.0, "slot_similarity": 0.1, "attention_entropy": 0.2}
    means |= {"fg_ari": 31.5, "generated_fg_ari": 42.5, "error": 1.0}
    previews = [("a.jpg", {"generated masks": Image.new("RGB", (4, 4))})]
    evaluation = Evaluation({0: means}, means, np.ones(3) / 3, previews, None, [])
    page = render_report(tmp_path, evaluation=(5, evaluation))
    assert "3.0 of 3 slots," in page and "<td>42.5</td>" in page and "no telling" in page


def test_report_escapes_and_redacts_dictionary_values(tmp_path):
    config = make_tiny_config()
    config.data.kwargs = {"roots": ["/mnt/alice/photos"], "title": "<script>"}
    page = render_report(tmp_path, config=config)
    assert "{&#34;roots&#34;: [&#34;./photos&#34;], &#34;title&#34;: &#34;&lt;script&gt;" in page
    assert "alice" not in page
