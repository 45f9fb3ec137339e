import numpy as np
import pytest
from support import make_tiny_config, read_metrics

import ocd
from ocd.data.builder import build_dataset
from ocd.data.images import read_mask
from ocd.data.sources import synthetic
from ocd.data.views import Views
from ocd.evaluation.evaluator import evaluate_predictions
from ocd.training.report import write_report


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    return Views(
        build_dataset(synthetic.make_builder("val", 11, 16), tmp_path_factory.mktemp("cache")), 16
    )


def make_oracle_predict(views, **faults):
    """Returns a predict function of the ground truth, with the outputs in `faults` replaced."""

    def predict_masks(batch, indices):
        truth = np.stack([read_mask(views.dataset.records[i]["instances"]) for i in indices])
        masks = np.eye(6, dtype=np.float32)[truth].transpose(0, 3, 1, 2)
        outputs = {"attention": masks, "generated": masks, "slots": np.eye(6)[None].repeat(4, 0)}
        outputs |= {"error": indices + 1.0, "error_other_slots": indices + 5.0}
        return outputs | {name: fault(outputs) for name, fault in faults.items()}

    return predict_masks


def test_evaluate_predictions_scores_each_image_once_per_mask_kind(views):
    blank = make_oracle_predict(views, generated=lambda outputs: outputs["generated"] * 0)
    result = evaluate_predictions(blank, views, 16, batch_size=4)
    assert (result.image_count, result.means["error"]) == (11, 6)
    assert result.means["fg_ari"] == result.means["mbo_instance"] == 100
    assert result.means["generated_fg_ari"] == 0
    assert evaluate_predictions(blank, views, 16, batch_size=4, limit=5).image_count == 5


@pytest.mark.parametrize(
    "faults, verdict",
    [
        ({}, "Healthy at step 3"),
        ({"attention": lambda o: np.sort(o["attention"], axis=1)}, "slots have collapsed"),
        ({"slots": lambda o: o["slots"] * 0 + 1}, "slots have collapsed"),
        ({"attention": lambda o: 0.99 / 6 + 0.01 * o["attention"]}, "Attention is uniform"),
        ({"error_other_slots": lambda o: o["error"]}, "denoiser ignores the slots"),
        ({"attention": lambda o: o["attention"][..., ::-1]}, "worse than before training"),
    ],
)
def test_report_names_only_the_injected_problem(views, tmp_path, faults, verdict):
    result = evaluate_predictions(make_oracle_predict(views, **faults), views, 16, batch_size=4)
    log_records = [{"step": 0, "loss": 1.0, "val/mbo_instance": 50 if "worse" in verdict else 1}]
    write_report(tmp_path, make_tiny_config(), log_records, (3, result), running=True)
    report = (tmp_path / "report.html").read_text()
    assert verdict in report and report.count('<p class="verdict') == 1


def test_evaluate_predictions_pairs_distinct_images(views):
    def predict_masks(batch, indices):
        assert np.all(indices[::2] != indices[1::2])
        return make_oracle_predict(views)(batch, indices)

    assert evaluate_predictions(predict_masks, views, 16, batch_size=4, limit=3).image_count == 3


def test_evaluate_predictions_rejects_nan(views):
    with pytest.raises(ocd.UserError, match="not finite"):
        evaluate_predictions(
            make_oracle_predict(views, error=lambda o: o["error"] * np.nan), views, 16, batch_size=4
        )


def test_untrained_denoiser_error_is_independent_of_slots(pixel_run):
    first, *_, last = read_metrics(pixel_run)
    assert first["val/error"] == first["val/error_other_slots"]
    assert last["val/error"] != last["val/error_other_slots"]
