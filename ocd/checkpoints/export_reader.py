"""Opens a CODA authors' checkpoint, or an export."""

from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ocd.checkpoints.authors_config import read_authors_config
from ocd.checkpoints.run_directory import parse_stored_config
from ocd.checkpoints.tensor_layout import (
    GRID_TENSOR,
    PROMPT_TENSOR,
    get_name_table,
    make_grid_buffer,
)
from ocd.config.validation import PROMPT_REGISTERS, require_condition
from ocd.method.components import loads_own_weights
from ocd.weights import model_files as names
from ocd.weights.files import read_tensors
from ocd.weights.model_files import ModelFiles
from ocd.weights.names import Params, convert_from_torch

RELEASED_MODEL_PREFIX = "hf://bacnguyen/coda/"
PYTORCH_ONLY_TENSORS = ("start_noise", "extra_noise", "alpha_bars")


class ExportReader:
    """Has the interface of a run's `Checkpoint`. `description` is an export's config.json."""

    def __init__(self, files: ModelFiles, description: dict[str, Any] | None) -> None:
        self.files = files
        self.from_authors = description is None
        if description is None:
            self.config = _load_authors_config(files)
            self.step = 0
            self.origin: dict[str, Any] = {"frozen": {}, "data": None}
            return
        self.config = parse_stored_config(description["config"], f"{files.name}/{names.CONFIG}")
        self.step, self.origin = description["step"], description["origin"]
        self.config.backbone.source = names.resolve_backbone_source(files, description)

    @cached_property
    def buffers(self) -> dict[str, np.ndarray]:
        tensors = {
            name: x
            for name, x in self._encoder_tensors.items()
            if name in (PROMPT_TENSOR, GRID_TENSOR)
        }
        path = self.files.get_file(names.ENCODER)
        size = self.config.slots.out_size
        if self.from_authors or self.config.registers.kind in PROMPT_REGISTERS:
            require_condition(PROMPT_TENSOR in tensors, f"{path} lacks the tensor {PROMPT_TENSOR}.")
            shape = tensors[PROMPT_TENSOR].shape
            require_condition(
                shape[::2] == (1, size) and len(shape) == 3,
                f"{PROMPT_TENSOR} in {path} has shape {shape}.",
            )
        if self.from_authors:
            grid = make_grid_buffer(self.config.backbone.size // 14)
            require_condition(GRID_TENSOR in tensors, f"{path} lacks the tensor {GRID_TENSOR}.")
            require_condition(
                tensors[GRID_TENSOR].shape == grid.shape
                and np.allclose(tensors[GRID_TENSOR], grid, atol=1e-3),
                f"{GRID_TENSOR} in {path} is not the grid of patch centers of its config.",
            )
        return tensors

    def read_arrays(
        self, abstract_tree: dict[str, Params], exact: bool = False
    ) -> dict[str, Params]:
        """Returns the groups in `abstract_tree`. With `exact`, other stored groups are an error."""
        groups = abstract_tree["trainable"] | {
            k: v for k, v in abstract_tree.items() if k != "trainable"
        }
        params: Params = {}
        for group, shapes in groups.items():
            file, table = get_name_table(group, shapes, self.config)
            tensors = self._read_group_tensors(file, group)
            params |= convert_from_torch(
                table, tensors, {group: shapes}, str(self.files.get_file(file))
            )
        if exact:
            stored_groups = {name.partition(".")[0] for name in self._other_tensors}
            stored_groups -= set(PYTORCH_ONLY_TENSORS)
            stored_groups -= {"backbone"} if loads_own_weights(self.config) else set()
            stored_groups |= {"denoiser"} if self.config.denoiser.finetune else set()
            require_condition(
                stored_groups <= groups.keys(),
                f"The config does not use {stored_groups - groups.keys()} of {self.files.name}.",
            )
        params = jax.tree.map(lambda x: x.astype(np.float32), params)
        return {item: params.pop(item) for item in abstract_tree if item != "trainable"} | {
            "trainable": params
        }

    def read_backbone(self, shapes: Params) -> Params:
        """Returns the weights of a frozen backbone that has no `backbone.source`."""
        return self.read_arrays({"trainable": {"backbone": shapes}})["trainable"].get(
            "backbone", {}
        )

    def _read_group_tensors(self, file: str, group: str) -> dict[str, np.ndarray]:
        """Returns the tensors of `group` in `file`. Unassigned encoder tensors go to "slots"."""
        if file == names.UNET:
            return read_tensors(self.files.get_file(file))
        if file == names.OTHER_WEIGHTS:
            return {
                name: x for name, x in self._other_tensors.items() if name.startswith(f"{group}.")
            }
        config = self.config
        token_names = set()
        if config.registers.kind not in PROMPT_REGISTERS:
            token_names = {get_name_table("registers", {}, config)[1][0].torch_name}
        group_names = (
            token_names
            if group == "registers"
            else self._encoder_tensors.keys() - token_names - self.buffers.keys()
        )
        return {name: x for name, x in self._encoder_tensors.items() if name in group_names}

    @cached_property
    def _encoder_tensors(self) -> dict[str, np.ndarray]:
        return read_tensors(self.files.get_file(names.ENCODER))

    @cached_property
    def _other_tensors(self) -> dict[str, np.ndarray]:
        return {} if self.from_authors else read_tensors(self.files.get_file(names.OTHER_WEIGHTS))


def _load_authors_config(files: ModelFiles) -> ConfigDict:
    config = read_authors_config(files.get_file(names.AUTHORS_CONFIG))
    if files.name.startswith(RELEASED_MODEL_PREFIX):
        dataset = files.name.removeprefix(RELEASED_MODEL_PREFIX).strip("/")
        config.paper = "coda_" + dataset.replace("-", "_")
    if isinstance(files.directory, Path):  # a relative base may lie beside the checkpoint
        candidates = (
            directory / config.base for directory in (files.directory, files.directory.parent)
        )
        config.base = str(next((path for path in candidates if path.is_dir()), config.base))
    return config
