"""Each preset trains and is evaluated at a reduced width, on files in its dataset's own layout."""

import json

import pytest
from layouts import WRITERS
from support import ROOT, read_metrics, reduce_preset, write_coco

import ocd
from ocd.config.loading import load_preset
from ocd.evaluation import probes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "preset", sorted({path.stem for path in ROOT.glob("configs/*.py")} - {"finetune"})
)
def test_preset_trains_and_evaluates(preset, tiny_base, tiny_dinov2, tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "STEPS", 40)
    monkeypatch.setattr("ocd.evaluation.image_quality.task.SAMPLE_COUNT", 8)
    config = reduce_preset(load_preset(preset)[1], tiny_base, tiny_dinov2)
    if (name := config.data.name) in WRITERS:
        config.data.dir = str(WRITERS[name](tmp_path / "data"))
    ocd.train(config, tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3

    if config.latent == "features":
        expected_keys = {"segmentation": "fg_ari"}
        data = write_coco(tmp_path / "coco")
    else:
        expected_keys = {"reconstruction": "ssim", "generation": "sampled_kd_dinov2"}
        data = None
        if name != "ffhq":
            expected_keys["segmentation"] = "codit_miou"
        if name in ("movi_c", "movi_e", "clevrtex", "synthetic"):
            expected_keys["properties"] = "probed_objects"
    options = {"networks": "dinov2", "dinov2": tiny_dinov2, "steps": 2, "out": tmp_path / "out"}
    scores = ocd.load(tmp_path / "run").evaluate(data=data, metrics=list(expected_keys), **options)
    assert set(expected_keys.values()) < scores.keys()
    saved = json.loads(next(tmp_path.glob("out/[!.]*.json")).read_text())
    is_official = name not in ("coco", "voc")  # any dataset may use these two layouts
    assert bool(saved["paper"]) == (bool(config.paper) and is_official)
