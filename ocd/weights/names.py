"""Converts between Flax parameters and PyTorch tensors with a table of names."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ocd.errors import UserError
from ocd.weights.tables import TensorMapping, map_same_name

Params = dict[str, Any]


def make_identity_name_table(shapes: Params) -> list[TensorMapping]:
    """Returns the table of a network whose modules have PyTorch's names."""
    return list(map(map_same_name, flatten_dict(shapes, sep="/")))


def convert_from_torch(
    table: list[TensorMapping], tensors: Mapping[str, np.ndarray], shapes: Params, source: str
) -> Params:
    """Fills the tree `shapes` from `tensors`, which must hold what the table names and no more."""
    expected = {mapping.torch_name for mapping in table}
    for problem, names in [
        ("lacks", expected - tensors.keys()),
        ("has unknown", tensors.keys() - expected),
    ]:
        if names:
            listed = ", ".join(sorted(names)[:5])
            raise UserError(
                f"{source} {problem} tensors ({len(names)}): {listed}. Is it the right model?"
            )

    mappings = {mapping.flax_path: mapping for mapping in table}
    params = {}
    for path, leaf in flatten_dict(shapes, sep="/").items():
        mapping = mappings[path]
        tensor, shape = tensors[mapping.torch_name], mapping.get_torch_shape(leaf.shape)
        if tensor.shape != shape:
            raise UserError(
                f"{mapping.torch_name} in {source} has shape {tensor.shape}, but its config "
                f"implies {shape}. Is it the right model?"
            )
        if mapping.inputs:
            tensor = tensor.reshape(len(tensor), -1)
        params[path] = np.moveaxis(tensor, (0, 1), (-1, -2)) if mapping.transposed else tensor
    return unflatten_dict(params, sep="/")


def check_shapes(actual: Any, expected: Any, source: str) -> None:
    expected_shapes, actual_shapes = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/"): x.shape
            for path, x in jax.tree.leaves_with_path(tree)
        }
        for tree in (expected, actual)
    )
    if differing := sorted(
        name
        for name in expected_shapes | actual_shapes
        if expected_shapes.get(name) != actual_shapes.get(name)
    ):
        name = differing[0]
        raise UserError(
            f"{source} does not fit the config in {len(differing)} arrays. For {name} it has "
            f"{actual_shapes.get(name, 'nothing')}, and the config needs "
            f"{expected_shapes.get(name, 'nothing')}."
        )


def convert_to_torch(table: list[TensorMapping], params: Params) -> dict[str, np.ndarray]:
    flat = flatten_dict(params, sep="/")
    tensors = {}
    for mapping in table:
        value = np.asarray(flat[mapping.flax_path])
        transposed = np.moveaxis(value, (-1, -2), (0, 1)) if mapping.transposed else value
        tensors[mapping.torch_name] = np.asarray(
            transposed.reshape(mapping.get_torch_shape(value.shape)), order="C"
        )
    return tensors
