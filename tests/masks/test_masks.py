"""Cluster initialization of slots, self-distillation, refinement, merging and the baselines."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from support import make_image, make_photos_config, sample_normal

import ocd
import ocd.pytorch
from ocd import UserError
from ocd.cli import main
from ocd.data.dataset import Dataset
from ocd.data.images import encode_png, read_mask
from ocd.data.loader import load_batch
from ocd.data.views import Views
from ocd.evaluation.segmentation.baselines import compute_baseline_masks
from ocd.masks.merge import merge_slots
from ocd.masks.refine import refine_masks
from ocd.masks.resize import compute_labels
from ocd.method.losses.distillation import compute_distillation_error, compute_target_clusters
from ocd.models.clusters import cluster_by_average_linkage
from ocd.models.random_walk import Walk, embed_by_random_walk
from ocd.pytorch import slot_attention as in_pytorch

compute_clusters = jax.jit(cluster_by_average_linkage, static_argnums=(1, 2))


def normalize_vectors(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def matches_scikit_learn(masks, points, **options):
    flat = points.reshape(-1, points.shape[-1])
    expected = AgglomerativeClustering(len(masks), **options).fit_predict(flat)
    return adjusted_rand_score(masks.argmax(axis=0).ravel(), expected) == 1


def make_one_hot_masks(labels):
    return np.eye(labels.max() + 1, dtype=np.float32)[:, labels]


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_average_linkage_matches_scikit_learn_and_pytorch(seed):
    points = normalize_vectors(sample_normal(8, 8, 5, seed=seed))  # one patch per fragment
    assert matches_scikit_learn(
        compute_clusters(points, 4), points, linkage="average", metric="cosine"
    )
    larger = normalize_vectors(sample_normal(12, 17, 5, seed=seed))
    expected = in_pytorch.cluster_by_average_linkage(torch.tensor(larger), 4)
    np.testing.assert_array_equal(compute_clusters(larger, 4), expected)


def test_average_linkage_gives_one_cluster_for_constant_features():
    assert compute_clusters(np.ones((8, 8, 5), np.float32), 4).sum(axis=1).tolist() == [64, 0, 0, 0]


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_baseline_masks_match_scikit_learn(seed):
    points = sample_normal(6, 9, 4, seed=seed)
    baselines = compute_baseline_masks(points, 3, seed)
    assert matches_scikit_learn(baselines["ward"], points, linkage="ward")
    average = {"linkage": "average", "metric": "sqeuclidean"}
    assert matches_scikit_learn(baselines["average_linkage"], points, **average)
    means = np.stack([points[mask > 0].mean(axis=0) for mask in baselines["k_means"]])
    nearest = np.linalg.norm(points[:, :, None] - means, axis=-1).argmin(axis=-1)
    np.testing.assert_array_equal(baselines["k_means"].argmax(axis=0), nearest)


@pytest.mark.parametrize(("walk_steps", "margin", "scale"), [(0, 0.4, 8), (8, 0.7, 16)])
def test_distillation_error_targets_mirrored_clusters_of_paired_image(walk_steps, margin, scale):
    left = np.broadcast_to(np.arange(8) < 3, (8, 8))
    image = np.where(left[..., None], 1, -1) * np.float32([1, 0])
    pair = np.stack([image, image[:, ::-1]])
    membership = jax.jit(compute_target_clusters, static_argnums=(1, 2))(pair, 2, walk_steps)
    matched_error, mismatched_error = (
        compute_distillation_error(x.reshape(2, 64, 2), membership, margin)
        for x in (pair, pair[::-1])
    )
    same_cluster_fraction = (24**2 + 40**2) / 64**2
    expected = same_cluster_fraction * np.log1p(np.exp(-scale * (1 - margin))) + (
        1 - same_cluster_fraction
    ) * np.log1p(np.exp(-scale * (1 + margin)))
    assert (
        matched_error == pytest.approx(expected, rel=1e-3)
        and mismatched_error > 100 * matched_error
    )


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([1, 3]), st.sampled_from([None, np.eye(35)]))
def test_random_walk_embedding_matches_stepwise_distribution(seed, step_count, membership):
    features = sample_normal(5, 7, 2, seed=seed)
    x = normalize_vectors(features.astype(float)).reshape(35, 2)
    positions = [((y + 0.5) / 5, (x + 0.5) / 7) for y, x in np.ndindex(5, 7)]
    weights = np.exp(15 * x @ x.T - cdist(positions, positions, "sqeuclidean") / (2 * 0.15**2))
    expected = np.eye(35)
    for _ in range(step_count):
        expected = expected @ (weights / weights.sum(axis=1, keepdims=True))
    embedding = jax.jit(embed_by_random_walk, static_argnums=1)(
        features, Walk(15, 0.15, step_count), membership
    )
    np.testing.assert_allclose(embedding**2, expected, atol=1e-5)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_random_walk_clusters_match_pytorch(seed):
    points = normalize_vectors(2 + sample_normal(12, 16, 5, seed=seed))
    expected = in_pytorch.cluster_by_average_linkage(torch.tensor(points), 4, random_walk=True)
    actual = compute_clusters(points, 4, True).argmax(axis=0)
    assert adjusted_rand_score(actual, expected.argmax(0)) == 1
    assert adjusted_rand_score(actual, compute_clusters(points, 4).argmax(axis=0)) < 0.9


def test_random_walk_targets_separate_distant_objects_with_equal_features():
    labels = np.zeros((16, 16), int)
    labels[6:10, 2:5], labels[6:10, 11:14] = 1, 2
    image = np.eye(2, dtype=np.float32)[labels.clip(0, 1)]
    pair = np.stack([image, image[:, ::-1]])
    clusters = np.asarray(compute_target_clusters(pair, 3, walk_steps=8))[0].argmax(axis=0)
    assert adjusted_rand_score(labels.ravel(), clusters) == 1


@pytest.mark.parametrize("crops", [0, 2])
def test_load_batch_returns_mirrored_pairs(crops, tmp_path):
    records = [{"image": encode_png(np.asarray(make_image(seed, 30, 20)))} for seed in range(5)]
    views = Views(Dataset(tmp_path, records, False, {}), 16, crops, True, 0.6)
    images = load_batch(replace(views, mirrored_pairs=True), 0, 10, step=3)["image"]
    np.testing.assert_array_equal(images[::2], images[1::2, :, ::-1])
    assert len(np.unique(images, axis=0)) == 10


@settings(max_examples=10)
@given(st.floats(22, 42), st.floats(22, 42))
def test_refine_masks_moves_border_to_image_edge(x, y):
    disc = np.hypot(*(np.indices((64, 64)) - np.reshape([y, x], (2, 1, 1)))) < 15
    image = np.where(disc[..., None], np.uint8([200, 40, 40]), np.uint8([30, 90, 160]))
    coarse = make_one_hot_masks(disc[2::4, 2::4].astype(int))
    fine = refine_masks(coarse, image)
    np.testing.assert_allclose(fine.sum(axis=0), 1, atol=1e-5)
    assert (fine.argmax(axis=0) != disc).sum() < (
        compute_labels(coarse, (64, 64)) != disc
    ).sum() / 5


def test_merge_slots_merges_redundant_masks_and_keeps_objects_separate():
    truth = np.zeros((32, 32), int)
    truth[4:12, 4:12], truth[4:12, 12:20], truth[20:28, 4:12] = 1, 2, 3
    features = np.eye(3, dtype=np.float32)[np.array([0, 1, 1, 2])[truth]]  # 1 and 2 look the same
    split = np.where((truth == 0) & (np.arange(32) > 22), 4, truth)
    split[23, 7] = 5
    masks = make_one_hot_masks(split)
    masks = np.concatenate([masks, 0.45 * masks[1:2]])
    masks[1] *= 0.55
    merged = merge_slots(masks, features)
    np.testing.assert_allclose(
        merged, np.pad(make_one_hot_masks(truth), ((0, 3), (0, 0), (0, 0))), atol=1e-6
    )


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 12), st.integers(1, 20))
def test_merge_slots_preserves_mask_sum_per_patch(seed, count, size):
    masks = np.asarray(torch.tensor(8 * sample_normal(count, size, size + 1, seed=seed)).softmax(0))
    merged = merge_slots(masks, sample_normal(size, size + 1, 3, seed=seed))
    np.testing.assert_allclose(merged.sum(axis=0), 1, atol=1e-5)
    assert set(merged.argmax(axis=0).flat) == set(np.flatnonzero(merged.any(axis=(1, 2))))


@pytest.fixture(scope="module")
def best(tmp_path_factory, tiny_dinov2, coco):
    config = make_photos_config(tiny_dinov2, coco, "best")
    config.update(eval_every=0, inference={"resolution": 112})
    directory = tmp_path_factory.mktemp("best")
    ocd.train(config, directory)
    return ocd.load(directory)


def test_distillation_is_only_gradient_source_of_slot_attention(best):
    method, trainable, frozen = best._loader.loaded_method
    batch = {"features": sample_normal(2, 4, 4, 32)}
    random_inputs = jax.jit(method.sample_random_inputs)(jax.random.key(0), np.arange(2))
    grads, _ = jax.jit(jax.grad(method.compute_loss, has_aux=True))(
        trainable, frozen, batch, random_inputs
    )
    assert grads["slots"]["position"]["kernel"].any() and not grads["slots"]["out"]["kernel"].any()
    assert grads["denoiser"]["final"]["linear"]["kernel"].any()


def test_encode_defaults_to_config_mask_options_and_matches_pytorch(best, tmp_path):
    image = make_image(0, 90, 50)
    assert best.encode(image).attention.shape == (3, 32, 56)
    scene = best.encode(image, refine=False)
    best.export(tmp_path)
    torch_model = ocd.pytorch.load(tmp_path)
    masks = torch_model.encode(torch_model.preprocess(image))[1][0].detach()
    np.testing.assert_allclose(masks, scene.attention, atol=2e-3)
    for invalid_options in ({"resolution": 5000}, {"resolution": 14}, {"slots": "many"}):
        with pytest.raises(UserError, match=next(iter(invalid_options))):
            best.encode(image, **invalid_options)


def test_segment_writes_masks_that_evaluate_scores(best, tmp_path, capsys):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
    for seed in range(2):
        make_image(seed, 64, 64).save(tmp_path / f"images/{seed}.png")
    run, output_directory = str(best.run), tmp_path / "out"
    assert not main(
        ["segment", run, f"{tmp_path}/images", f"--out={output_directory}", "--slots=auto"]
    )
    for path in output_directory.glob("masks/*.png"):
        Image.fromarray(read_mask(path) + 1).save(tmp_path / "masks" / path.name)
    data = [
        f"--data={tmp_path}/images",
        f"--masks={tmp_path}/masks",
        f"--out={output_directory}/scores",
    ]
    assert not main(["evaluate", run, *data, "--slots=auto"])
    table = capsys.readouterr().out
    assert "ward" in table and "4 slots, merging, 112 px, refinement" in table
    scores = json.loads(next(output_directory.glob("scores/*.json")).read_text())["scores"]
    assert scores["mbo_instance"] > 99 > scores["ward_mbo_instance"]


def test_encode_from_merged_scene_enables_merging(best, monkeypatch):
    monkeypatch.setattr("ocd.masks.merge.DUPLICATE_THRESHOLD", -1)  # so that all slots merge
    first, second = make_image(0, 64, 64), make_image(1, 64, 64)
    scene = best.encode(first, slots="auto")
    counts = [best.encode(second, start=scene, slots=n).present.sum() for n in (None, "auto", 4)]
    assert scene.present.sum() == 1 and counts == [1, 1, 4]
    mixed = ocd.mix(best.encode([first, second]))  # whose masks are empty too
    assert best.encode(second, start=mixed).present.all()


def test_encode_from_a_scene_renumbers_the_frames_own_clusters(best):
    image, order = make_image(0, 64, 64), [2, 0, 1]
    scene = best.encode(image, refine=False)
    arrays = scene.slots[order], scene.attention[order], scene.state[order]
    following = best.encode(image, start=ocd.Scene(*arrays, scene.size), refine=False)
    np.testing.assert_allclose(following.attention, scene.attention[order], atol=1e-5)
