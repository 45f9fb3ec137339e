"""The public scores, against scikit-image, torchmetrics, transformers and scikit-learn."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import metrics as skimage
from sklearn.linear_model import LogisticRegression
from support import compute_relative_error, make_image, sample_normal
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore
from torchmetrics.image.kid import KernelInceptionDistance

from ocd import UserError, metrics
from ocd.evaluation import probes
from ocd.evaluation.image_quality import dinov2_features
from ocd.pytorch import perceptual


class IdentityNetwork(torch.nn.Identity):
    """A network whose features are its input."""

    num_features = 12


def compute_torchmetric(metric, real, generated):
    metric.update(torch.tensor(real).double(), real=True)
    metric.update(torch.tensor(generated).double(), real=False)
    return metric.compute()


@given(st.integers(11, 40), st.integers(11, 40), st.integers(1, 120), st.booleans())
def test_psnr_and_ssim_match_scikit_image(height, width, noise, as_floats):
    image = np.asarray(make_image(noise, width, height))
    other = (image + noise * sample_normal(height, width, 3)).clip(0, 255).astype(np.uint8)
    pair = (image / 255, other / 255) if as_floats else (image, other)
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    assert metrics.ssim(*pair) == pytest.approx(skimage.structural_similarity(image, other, **wang))
    assert metrics.psnr(*pair) == pytest.approx(skimage.peak_signal_noise_ratio(image, other))
    assert metrics.mse(*pair) == pytest.approx(skimage.mean_squared_error(image, other) / 255**2)


@settings(max_examples=20)
@given(st.integers(3, 60), st.integers(3, 60), st.floats(0, 2))
def test_frechet_distance_matches_torchmetrics(n, m, shift):
    real, generated = (
        sample_normal(n, 12) @ sample_normal(12, 12),
        sample_normal(m, 12, seed=1) + shift,
    )
    expected = float(
        compute_torchmetric(FrechetInceptionDistance(IdentityNetwork()), real, generated)
    )
    assert metrics.frechet_distance(real, generated) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("size, subsets, tolerance", [(200, 1, 1e-9), (50, 2000, 0.03)])
def test_kernel_distance_matches_torchmetrics(size, subsets, tolerance):
    torch.manual_seed(0)
    real, generated = sample_normal(200, 12), 1.5 * sample_normal(200, 12, seed=1) + 0.5
    metric = KernelInceptionDistance(IdentityNetwork(), subsets=subsets, subset_size=size)
    expected = float(compute_torchmetric(metric, real, generated)[0])
    actual = metrics.kernel_distance(real, generated, subsets, size)
    assert actual == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("splits", [10, 6])
def test_inception_score_matches_torchmetrics(splits):
    logits, metric = 3 * sample_normal(60, 12), InceptionScore(IdentityNetwork(), splits=splits)
    metric.update(torch.tensor(logits))
    torch.manual_seed(0)
    expected = float(metric.compute()[0])
    torch.manual_seed(0)
    shuffled = logits[torch.randperm(60)]  # as they shuffle
    assert metrics.inception_score(shuffled, splits) == pytest.approx(expected, rel=1e-5)


def test_dinov2_features_match_transformers_class_token(tiny_dinov2):
    from transformers import Dinov2Model

    assert dinov2_features.MIN_PATCHES <= 5  # so 70 px is not resized
    images = np.stack([make_image(seed, 70, 70) for seed in range(3)])
    x = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = Dinov2Model.from_pretrained(tiny_dinov2)(torch.tensor(x).float().permute(0, 3, 1, 2))
    actual = metrics.Dinov2(tiny_dinov2)(images)["features"]
    assert compute_relative_error(actual, expected.pooler_output.detach().numpy()) < 1e-4


@pytest.mark.parametrize("network", [perceptual.Inception, perceptual.Lpips])
def test_perceptual_networks_reject_unpublished_weights(tmp_path, network):
    torch.save({"weight": torch.randn(3)}, tmp_path / "random.pth")
    with pytest.raises(UserError, match="random.pth is not a copy of"):
        network(tmp_path / "random.pth")


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: metrics.psnr(np.full((12, 12, 3), 200.0), np.ones((12, 12, 3))), "from 200 to"),
        (
            lambda: metrics.ssim(np.ones((3, 12, 12)), np.ones((3, 12, 12))),
            "height, width, channel",
        ),
        (lambda: metrics.mse(np.ones((4, 4, 3)), np.ones((4, 4, 1))), "shapes differ"),
        (
            lambda: metrics.frechet_distance(sample_normal(1, 4), sample_normal(5, 4)),
            "at least two",
        ),
        (lambda: metrics.segmentation(np.ones((4, 4)), np.ones((4, 4), int)), "whole numbers"),
        (
            lambda: metrics.probe(sample_normal(4, 2), np.arange(4), ["a", "a", "b", "b"]),
            "three videos",
        ),
    ],
)
def test_metrics_reject_invalid_arrays(call, message):
    with pytest.raises(UserError, match=message):
        call()


@given(st.integers(0, 4), st.integers(1, 4), st.integers(0, 1000))
def test_match_slots_and_codit_miou_use_optimal_assignments(objects, slots, seed):
    rng = np.random.default_rng(seed)
    true, predicted = (
        rng.choice(n, (30, 40), p=rng.dirichlet([2] * n)) for n in (objects + 1, slots)
    )
    object_labels = [n for n in range(1, objects + 1) if (true == n).any()]
    padded = [*range(slots), *[-1] * max(len(object_labels) - slots, 0)]
    choices = [
        list(zip(object_labels, p, strict=True))
        for p in itertools.permutations(padded, len(object_labels))
    ]

    def sum_over_pairs(pairs, measure):
        return sum(measure(true == n, predicted == slot) for n, slot in pairs)

    def compute_cosine(a, b):
        return (a & b).sum() / max(a.sum() * b.sum(), 1) ** 0.5

    actual = list(zip(*metrics.match_slots(true, predicted, slots), strict=True))
    assert len(actual) == min(len(object_labels), slots)
    assert sum_over_pairs(actual, compute_cosine) == pytest.approx(
        max(sum_over_pairs(pairs, compute_cosine) for pairs in choices)
    )

    shared = [sum_over_pairs(pairs, lambda a, b: (a & b).sum()) for pairs in choices]
    best = [pairs for pairs, n in zip(choices, shared, strict=True) if n == max(shared)]
    ious = [sum_over_pairs(pairs, lambda a, b: (a & b).sum() / (a | b).sum()) for pairs in best]
    score = metrics.segmentation(8_000_000 * true, 8_000_000 * predicted)["codit_miou"]
    assert (
        np.isclose(score * len(object_labels) / 100, ious).any()
        if object_labels
        else np.isnan(score)
    )


@given(
    st.lists(st.integers(0, 30), min_size=3).filter(lambda g: len(set(g)) > 2), st.integers(0, 9)
)
def test_split_groups_returns_disjoint_groups(groups, seed):
    parts = probes.split_groups(groups, seed)
    assert sorted(np.concatenate(parts)) == list(range(len(groups))) and min(map(len, parts)) > 0
    assert sum(len({groups[index] for index in part}) for part in parts) == len(set(groups))


@pytest.fixture
def small_probes(monkeypatch):
    monkeypatch.setattr(probes, "HIDDEN_SIZE", 32)
    monkeypatch.setattr(probes, "BATCH_SIZE", 64)


def test_probe_reaches_expected_score_in_label_units(small_probes):
    slots, groups = 5 * sample_normal(900, 6) + 3, np.arange(900)
    classes = np.array(["cube", "sphere"])[(slots[:, 0] + 2 * sample_normal(900) > 3).astype(int)]
    train, _, test = probes.split_groups(groups, 0)
    expected = 100 * LogisticRegression().fit(slots[train], classes[train]).score(
        slots[test], classes[test]
    )
    assert metrics.probe(slots, classes, groups) == pytest.approx(expected, abs=3)
    noisy = 10 * np.abs(slots[:, :2] - 3) + 7 * sample_normal(900, 2)  # no linear map reads this
    assert metrics.probe(slots, noisy, groups) == pytest.approx(49, rel=0.25)


def test_probe_leaks_video_identity_only_with_coda_protocol(small_probes):
    videos = np.arange(60).repeat(8)
    slots = sample_normal(60, 64)[videos] + 0.01 * sample_normal(480, 64)
    labels = np.random.default_rng(0).integers(4, size=60)[videos]  # unrelated to the slots
    assert metrics.probe(slots, labels, videos) < 60
    assert metrics.probe(slots, labels, videos, "coda") > 95
