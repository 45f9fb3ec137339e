import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_detection import BLUE, GREEN, RED, YELLOW, MockModel, run_detect, write_image
from sklearn.neighbors import NearestNeighbors

from benchmarks.commands import search as benchmark
from ocd.errors import UserError
from ocd.inference import categories
from ocd.inference.search import ObjectIndex
from ocd.outputs import object_table


@pytest.fixture
def index(tmp_path, monkeypatch):
    """In a.png and b.png, a green object lies inside a red one."""
    monkeypatch.chdir(tmp_path)
    nested = (RED, (5, 5, 30, 20)), (YELLOW, (10, 10, 8, 6))
    write_image(Path("photos/a.png"), *nested, (BLUE, (45, 25, 10, 12)))
    write_image(Path("photos/b.png"), *nested)
    write_image(Path("photos/c.png"), (GREEN, (5, 5, 9, 9)))
    run_detect(monkeypatch, "photos", "--out=found", "--seed=7")
    return ObjectIndex("found")


def list_objects(result):
    return [(found.file_name, found.score) for found in result.objects]


def test_search_queries_best_scored_object_at_pixel(index):
    assert index.search("photos/a.png", (12, 12)).query.box == (5, 5, 30, 20)


def test_search_omits_query_and_overlapping_objects(index):
    result = index.search("photos/a.png", (12, 12))
    assert list_objects(result) == [("b.png", 0.9), ("c.png", 0.6), ("a.png", 0.3)]


def test_search_recognizes_renamed_image(index):
    shutil.move("photos/c.png", "renamed.jpg")
    assert list_objects(index.search("renamed.jpg", (5, 5), count=2))[0][1] == 0.6


def test_search_detects_in_new_image_with_recorded_options(index):
    model = MockModel()
    result = index.search(write_image(Path("new.png"), (BLUE, (0, 0, 4, 4))), (3, 3), 1, model)
    assert list_objects(result) == [("a.png", 0.3)] and model.calls[0]["seed"] == 7


@pytest.mark.parametrize(
    "model, message",
    [(None, "model is needed"), (MockModel("other"), "other weights"), (MockModel(), "no object")],
)
def test_search_reports_unusable_model_or_image(index, model, message):
    with pytest.raises(UserError, match=message):
        index.search(np.zeros((9, 9, 3), np.uint8), (3, 3), model=model)


@pytest.mark.parametrize("at", [(-1, 5), (5, 40), (5.5, 5), (5,), "5,5"])
def test_search_rejects_invalid_pixel(index, at):
    with pytest.raises(UserError, match="^at"):
        index.search("photos/a.png", at)


def test_search_matches_scikit_learn_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(object_table, "ROW_GROUP_SIZE", 7)
    monkeypatch.setattr(benchmark, "OBJECTS_PER_IMAGE", 1)
    benchmark.write_table(tmp_path, 200, 5)
    embeddings = np.array(pq.read_table(tmp_path / "objects.parquet")["embedding"].to_pylist())
    distances, indices = NearestNeighbors(metric="cosine").fit(embeddings).kneighbors(None, 30)
    result = ObjectIndex(tmp_path).search(tmp_path / benchmark.QUERY_NAME, (0, 0), 30)
    assert [found.id for found in result.objects] == indices[0].tolist()
    assert result.similarities == pytest.approx(1 - distances[0], abs=1e-5)


@pytest.mark.parametrize(
    "edit_table, message",
    [
        (lambda table: table.slice(0, 0), "has no objects"),
        (lambda table: table.drop_columns("embedding"), "lacks the column embedding"),
        (lambda table: pa.table({"a": [1]}), "no record of its model"),
    ],
)
def test_object_index_reports_invalid_table(index, edit_table, message):
    pq.write_table(edit_table(pq.read_table("found/objects.parquet")), "objects.parquet")
    with pytest.raises(UserError, match=message):
        ObjectIndex(".")


def test_object_index_reports_truncated_table(index):
    Path("objects.parquet").write_bytes(Path("found/objects.parquet").read_bytes()[:-20])
    with pytest.raises(UserError, match="Cannot read .*objects.parquet"):
        ObjectIndex(".")


def test_find_categories_has_confident_objects_once_per_image(index, monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORY_COUNT", 1)
    (category,) = index.find_categories()
    assert category.size == 5
    assert [found.box for found in category.examples][:2] == 2 * [(10, 10, 8, 6)]
    assert sorted(found.file_name for found in category.examples) == ["a.png", "b.png", "c.png"]


def test_cluster_objects_recovers_groups_from_a_sample(monkeypatch):
    monkeypatch.setattr(categories, "MAX_SAMPLE_SIZE", 60)
    monkeypatch.setattr(categories, "CHUNK_SIZE", 50)
    labels = np.repeat([0, 1, 2, 3], [40, 150, 90, 100])
    clusters = categories.cluster_objects(np.eye(4)[labels], np.where(labels == 3, 0.1, 0.8))
    assert [cluster.size for cluster in clusters] == [150, 90, 40]
    assert [set(labels[cluster.sampled_indices]) for cluster in clusters] == [{1}, {2}, {0}]


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1)), min_size=1, max_size=40))
def test_cluster_objects_includes_best_object_of_any_collection(objects):
    labels, scores = map(np.array, zip(*objects, strict=True))
    clusters = categories.cluster_objects(np.eye(6, dtype=np.float32)[labels], scores)
    indices = np.concatenate([cluster.sampled_indices for cluster in clusters])
    assert scores.argmax() in indices
    assert len(set(indices)) == len(indices) == sum(cluster.size for cluster in clusters)
