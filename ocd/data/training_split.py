"""Finds a stored model's training split again, by the fingerprint of its file names and sizes."""

import copy
from contextlib import suppress

from ml_collections import ConfigDict

from ocd.data.builder import Builder, build_dataset
from ocd.data.datasets import find_builder, resolve_dataset_name
from ocd.data.sources import coco, voc
from ocd.data.sources.video_directory import match_fingerprint
from ocd.data.training_images import TrainingImages
from ocd.errors import UserError
from ocd.storage import get_cache_directory, to_path


def find_training_split(fingerprint: str | None, *candidates: ConfigDict) -> Builder | None:
    """Returns the training split with that fingerprint, among the `data` configs given."""
    for candidate in map(copy.deepcopy, candidates if fingerprint else ()):
        # A layout that `auto` now recognizes may have been trained on as a plain `folder`.
        for name in dict.fromkeys([candidate.name, "folder"]):
            candidate.name = name
            with suppress(UserError):
                builders = {"train": find_builder(candidate, "train")}
                builder = match_fingerprint(builders, fingerprint)["train"]
                if builder.compute_fingerprints()[0] == fingerprint:
                    return builder
    return None


def may_have_used_folder_dataset(data: ConfigDict) -> bool:
    """Returns whether a run without a record read `data` as `folder`, or may have.

    For such runs, `auto` recognized fewer layouts than it does now.
    """
    if data.name != "auto":
        return bool(data.name == "folder")
    try:
        name, root = resolve_dataset_name(data), to_path(data.dir)
    except UserError:
        return True
    if name == "coco":
        return coco.find_year(root) != 2017
    if name == "voc" and (layout := voc.find_layout(root)):
        val_list = layout.subsets.get("val")
        has_val_list = val_list is not None and val_list.parent.name != "Main"
        return not has_val_list or (layout.root != root and layout.root.name == "VOC2007")
    return not name.startswith(("movi", "octscenes", "clevrtex"))


def recover_training_images(training_split: Builder, config: ConfigDict) -> TrainingImages:
    """Computes the record of a model that was stored without one. `config` is the model's."""
    hashes = (
        build_dataset(training_split, get_cache_directory()).image_hashes
        if not training_split.is_generated
        else ()
    )
    fingerprint = training_split.compute_fingerprints()[0]
    return TrainingImages(fingerprint, frozenset(hashes), complete=not config.init_from)
