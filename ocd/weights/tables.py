"""Mappings between Flax parameters and PyTorch tensors. It does not import JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorMapping:
    flax_path: str  # a path in the parameter tree
    torch_name: str
    transposed: bool = False  # PyTorch puts a layer's outputs first
    inputs: tuple[int, ...] = ()  # a convolution's (channels, height, width), which we flatten

    def get_torch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not self.transposed:
            return shape
        *window, inputs, outputs = shape
        return (outputs, *(self.inputs or (inputs, *window)))


def map_linear(
    flax_path: str, torch_name: str, inputs: tuple[int, ...] = ()
) -> list[TensorMapping]:
    return [
        TensorMapping(
            f"{flax_path}/kernel", f"{torch_name}.weight", transposed=True, inputs=inputs
        ),
        TensorMapping(f"{flax_path}/bias", f"{torch_name}.bias"),
    ]


def map_norm(flax_path: str, torch_name: str) -> list[TensorMapping]:
    return [
        TensorMapping(f"{flax_path}/scale", f"{torch_name}.weight"),
        TensorMapping(f"{flax_path}/bias", f"{torch_name}.bias"),
    ]


def map_same_name(flax_path: str) -> TensorMapping:
    """Returns the mapping of a parameter whose modules have PyTorch's names."""
    *modules, name = flax_path.split("/")
    torch_name = "weight" if name in ("kernel", "scale", "embedding") else name
    return TensorMapping(flax_path, ".".join([*modules, torch_name]), transposed=name == "kernel")
