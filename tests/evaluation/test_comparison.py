"""`ocd.compare`: grouping, statistics, and which metrics may share a row."""

import csv
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logged_runs import save_evaluation, write_logged_run
from support import ROOT

import ocd
from ocd import UserError
from ocd.evaluation.comparison.formats import format_csv, format_latex


def get_groups(*runs, **options):
    return ocd.compare(runs, **options).to_dict()["groups"]


def get_metrics(group, source):
    (metrics,) = (result["metrics"] for result in group["results"] if result["source"] == source)
    return metrics


def count_sections(runs, source):
    sections = [section for section in ocd.compare(runs).sections if section.source == source]
    return len({section.description for section in sections})


@settings(max_examples=5)
@given(scores=st.lists(st.floats(-100, 100), min_size=2, max_size=4))
def test_compare_gives_mean_and_sample_std_over_seeds(scores, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    runs = [write_logged_run(root / str(i), score, {"seed": i}) for i, score in enumerate(scores)]
    (group,) = get_groups(*runs)
    for key, factor in [("fg_ari", 1), ("generated_fg_ari", 0.5)]:
        cell = get_metrics(group, "validation")[key]
        expected = factor * np.mean(scores), factor * np.std(scores, ddof=1)
        assert (cell["mean"], cell["std"]) == pytest.approx(expected, abs=1e-9)


def test_compare_ignores_keys_that_cannot_change_a_metric(tmp_path):
    changes = {"seed": 1, "log_every": 7, "data.dir": "/copy/coco2", "backbone.source": "/dino"}
    runs = write_logged_run(tmp_path / "a", 30), write_logged_run(tmp_path / "b", 34, changes)
    text = ocd.compare(runs).format_table()
    assert re.search(r"^fg_ari +32.0 ± 2.8$", text, re.MULTILINE)
    assert "sample standard deviation" in text and "Config keys" not in text


@pytest.mark.parametrize(
    "changes, options, expected",
    [
        ({"slots.count": 11}, {}, {"slots.count": 11}),
        ({"inference.refine": True}, {}, {"inference.refine": True}),
        ({"losses.extra.name": "lab:loss"}, {}, {"losses.extra.name": "lab:loss"}),
        ({"data.dir": "/secret/voc"}, {"data": "c" * 16}, {"data.dir": "./voc"}),
        ({}, {"data": "c" * 16}, {"data (fingerprint)": "c" * 16}),
        ({}, {"steps": (100,)}, {}),
        ({"seed": 0}, {}, {}),
    ],
)
def test_compare_separates_runs_that_are_not_replicates(changes, options, expected, tmp_path):
    other = write_logged_run(tmp_path / "b", 34, {"seed": 1} | changes, **options)
    first, second = get_groups(write_logged_run(tmp_path / "a"), other)
    assert (first["runs"], second["runs"], second["config"]) == (["a"], ["b"], expected)


def test_compare_counts_a_repeated_directory_once(tmp_path):
    runs = [write_logged_run(tmp_path / name / "run", 30, {"seed": int(name)}) for name in "01"]
    (tmp_path / "link").symlink_to(runs[0])
    (group,) = get_groups(*runs, runs[0], tmp_path / "link")
    assert group["runs"] == ["0/run", "1/run"]


def test_compare_notes_different_steps(tmp_path):
    runs = write_logged_run(tmp_path / "a"), write_logged_run(tmp_path / "b", steps=(100,))
    assert "different steps" in str(ocd.compare(runs))
    assert "different steps" not in str(ocd.compare(runs, step=100))


@pytest.mark.parametrize(
    "changes, options",
    [
        ({"eval_images": 3}, {}),
        ({"data.score_size": 64}, {}),
        ({"data.masks": "/data/other_masks"}, {}),
        ({}, {"data": "c" * 16}),
    ],
)
def test_compare_separates_validation_on_other_images(changes, options, tmp_path):
    other = write_logged_run(tmp_path / "b", 34, {"seed": 1} | changes, **options)
    assert count_sections([write_logged_run(tmp_path / "a"), other], "validation") == 2


@pytest.mark.parametrize(
    "changes, expected_count",
    [
        ({"slots": 11, "baselines": False, "data_build": "copy"}, 1),
        ({"dataset": "voc"}, 2),
        ({"split": "train"}, 2),
        ({"images": 2}, 2),
        ({"data_fingerprint": "c" * 16}, 2),
        ({"masking": {"refine": True}}, 2),
        ({"seed": 1}, 2),
    ],
)
def test_compare_averages_only_evaluations_of_one_protocol(changes, expected_count, tmp_path):
    runs = [write_logged_run(tmp_path / str(seed), 30, {"seed": seed}) for seed in range(2)]
    save_evaluation(runs[0], 40.0)
    save_evaluation(runs[1], 50.0, **changes)
    assert count_sections(runs, "evaluate") == expected_count
    text = str(ocd.compare(runs))
    assert ("45.0 ± 7.1" if expected_count == 1 else "40.0 (n=1)") in text


def test_compare_step_selects_every_source(tmp_path):
    run = write_logged_run(tmp_path / "a")
    save_evaluation(run, 40.0, step=100)
    save_evaluation(run, 50.0)
    for step, expected in [(100, [40, 20, 0.5]), (None, [50, 30, 1])]:
        (group,) = get_groups(run, step=step)
        cells = [get_metrics(group, source)["fg_ari"] for source in ("evaluate", "validation")]
        cells.append(get_metrics(group, "training")["training_minutes"])
        assert [cell["mean"] for cell in cells] == pytest.approx(expected)


def test_compare_notes_evaluations_of_other_steps(tmp_path):
    save_evaluation(run := write_logged_run(tmp_path / "a"), 40.0, step=100)
    assert count_sections([run], "evaluate") == 0
    assert "only at other steps: 100." in str(ocd.compare(run))


def test_compare_leaves_out_an_evaluation_of_other_weights(tmp_path, log):
    run = write_logged_run(tmp_path / "a")
    (run / "checkpoints/200/checksums.json").write_text("{}")
    save_evaluation(run, 40.0, model_fingerprint="other")
    assert count_sections([run], "evaluate") == 0
    assert "scored other weights" in log.text


def test_compare_ignores_a_partial_last_line_and_nonfinite_values(tmp_path):
    run = write_logged_run(tmp_path / "a")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 300, "val/fg_ari": 1.5, "loss": NaN}\n{"step": 400, "val/fg')
    (group,) = json.loads(ocd.compare(run).format_table("json"))["groups"]
    assert group["step"] == 300
    assert [list(result["metrics"]) for result in group["results"]] == [["fg_ari"]]


def test_compare_rejects_a_damaged_log(tmp_path):
    path = write_logged_run(tmp_path / "a") / "metrics.jsonl"
    path.write_text("{\n" + path.read_text())
    with pytest.raises(UserError, match="Line 1 of .*metrics.jsonl is damaged"):
        ocd.compare(tmp_path / "a")


@pytest.mark.parametrize(
    "options, message",
    [({"step": 150}, "step is 150.*one of: 100, 200"), ({"metrics": "fgari"}, "fgari.*fg_ari")],
)
def test_compare_lists_the_valid_choices(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        ocd.compare(write_logged_run(tmp_path / "a"), **options)


def test_compare_reads_stored_runs_of_format_1():
    root = ROOT / "tests/stored_runs/format_1"
    groups = get_groups(root / "features", root / "pixels")
    assert [group["config"]["latent"] for group in groups] == ["features", "pixels"]
    assert get_metrics(groups[1], "training")["loss"]["mean"] == 0.36574819684028625


@given(st.text('=+-@;,"\t\r\n a', min_size=1, max_size=6))
def test_format_csv_writes_no_formula(text):
    metrics = {text: {"mean": -1.5, "std": None, "values": {text: -1.5}}}
    result = {"source": "evaluate", "conditions": text, "metrics": metrics}
    content = format_csv([{"name": text, "step": 1, "config": {text: text}, "results": [result]}])
    (row,) = csv.DictReader(io.StringIO(content))
    assert row.pop("mean") == "-1.5"
    cells = [part for cell in row.values() for part in cell.split(";")]
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


def test_format_latex_escapes_special_characters():
    latex = format_latex([["[a]", r"\input{x}_50%&$#~^", "1 ± 2"]], [])
    assert (
        r"{[}a] & \textbackslash{}input\{x\}\_50\%\&\$\#\textasciitilde{}\textasciicircum{}"
        r" & 1 $\pm$ 2 \\"
    ) in latex.splitlines()
