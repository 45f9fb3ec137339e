"""`Results`: the spread over seeds, and saving."""

import json

import pytest

from ocd.evaluation.results import Results, SeedMetrics

PROTOCOL = {"dataset": "coco", "split": "val"}


def create_results(*scores_by_seed, **protocol):
    by_seed = {seed: SeedMetrics([scores]) for seed, scores in enumerate(scores_by_seed)}
    return Results(PROTOCOL | protocol, ["a.jpg"], by_seed)


def test_table_omits_std_if_no_score_depends_on_the_seed():
    results = create_results(*3 * [{"fg_ari": 0.1}])
    assert (
        "±" not in results.format_table() and "do not depend on the seed" in results.format_table()
    )
    assert results.summarize_scores() == {"images": 1, "fg_ari": 0.1, "fg_ari_std": 0.0}


def test_table_shows_std_of_seed_dependent_scores(tmp_path):
    results = create_results(
        {"fg_ari": 40.0, "ari": 10.0, "ami": 5.0}, {"fg_ari": 40.0, "ari": 12.0, "ami": 5.01}
    )
    lines = [" ".join(line.split()) for line in results.format_table().splitlines()]
    assert {"FG-ARI 40.0", "ARI 11.0 ± 1.4", "AMI 5.0 ± <0.1"} < set(lines)
    assert "A score without ± is identical for all 2 seeds." in lines
    results.save_files(tmp_path)
    assert json.loads(next(tmp_path.glob("*.json")).read_text())["seed_independent"] == ["fg_ari"]


@pytest.mark.parametrize("fixture_name", ["tmp_path", "bucket"])
def test_save_keeps_other_results_and_modified_files(request, fixture_name):
    directory = request.getfixturevalue(fixture_name)
    for score in (1.0, 2.0, 1.0):
        create_results({"fg_ari": score}).save_files(directory)
    records = [json.loads(path.read_text()) for path in directory.glob("*.json")]
    assert sorted(record["scores"]["fg_ari"] for record in records) == [1.0, 2.0]

    (annotated_path,) = directory.glob("*-2.csv")
    annotated_path.write_text("annotated")
    create_results({"fg_ari": 2.0}).save_files(directory)
    assert annotated_path.read_text() == "annotated" and any(directory.glob("*-3.csv"))


def test_save_with_overwrite_replaces_the_results_of_the_same_protocol(tmp_path):
    create_results({"fg_ari": 1.0}).save_files(tmp_path)
    create_results({"fg_ari": 2.0}).save_files(tmp_path, overwrite=True)
    (path,) = tmp_path.glob("*.json")
    assert json.loads(path.read_text())["scores"]["fg_ari"] == 2.0


def test_results_count_the_unannotated_images():
    image_scores = [{"fg_ari": 40.0}, {"fg_ari": float("nan")}, {"fg_ari": float("nan")}]
    results = Results(
        {"dataset": "cvat", "split": "all"}, list("abc"), {0: SeedMetrics(image_scores)}
    )
    assert results.summarize_scores() == {"images": 3, "unannotated_images": 2, "fg_ari": 40}
    assert "2 of them have no annotation" in results.format_table()
