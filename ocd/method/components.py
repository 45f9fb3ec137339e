"""Looks up a config's backbone, slot module and decoder, and reads what each class declares.

docs/extending.md describes the declarations. Built-in classes make the same ones.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from ocd.config.built_in import BACKBONES, DECODERS, SLOT_MODULES
from ocd.config.components import import_component
from ocd.config.validation import require_condition
from ocd.models.slot_attention import SlotAttention

BUILT_IN_BY_SECTION = {"backbone": BACKBONES, "slots": SLOT_MODULES, "denoiser": DECODERS}
FLAX_FIELDS = ("parent", "name")
CALL_SIGNATURES = {
    "slots": "(noisy, t, slots, present)",
    "context": "(noisy, t, context)",
    "reconstruction": "(slots)",
    "autoregressive": "(slots, target)",
}


@dataclass(frozen=True)
class DecoderTraits:
    """The class attributes of a decoder, with their defaults."""

    conditioning: str = ""  # a key of `CALL_SIGNATURES`
    returns_masks: bool = False
    returns_cross_attention: bool = False
    is_pretrained: bool = False  # whether it is the UNet of `base`

    @property
    def is_denoiser(self) -> bool:
        return self.conditioning in ("slots", "context")

    @property
    def uses_context(self) -> bool:
        return self.conditioning == "context"

    @property
    def needs_target(self) -> bool:
        return self.conditioning == "autoregressive"


def describe_component(config: ConfigDict, section: str) -> str:
    return f"{section}.name={config[section].name}"


def get_component_class(config: ConfigDict, section: str) -> Any:
    """Returns the `nn.Module` subclass that `section` names, importing its module."""
    component = import_component(
        f"{section}.name", config[section].name, BUILT_IN_BY_SECTION[section]
    )
    require_condition(
        isinstance(component, type) and issubclass(component, nn.Module),
        f"{describe_component(config, section)} must be a subclass of flax.linen.Module, but is "
        f"{component!r}.",
    )
    return component


def get_decoder_traits(config: ConfigDict) -> DecoderTraits:
    decoder_class = get_component_class(config, "denoiser")
    traits = DecoderTraits(
        **{
            trait.name: config.denoiser.kwargs.get(
                trait.name, getattr(decoder_class, trait.name, trait.default)
            )
            for trait in dataclasses.fields(DecoderTraits)
        }
    )
    choices = ", ".join(f"'{name}' for {call}" for name, call in CALL_SIGNATURES.items())
    require_condition(
        traits.conditioning in CALL_SIGNATURES,
        f"{describe_component(config, 'denoiser')} has conditioning={traits.conditioning!r}. Set "
        f"that class attribute by the arguments of __call__: {choices}.",
    )
    return traits


def can_generate_images(config: ConfigDict) -> bool:
    return config.latent != "features" and not get_decoder_traits(config).needs_target


def is_backbone_frozen(config: ConfigDict) -> bool:
    """Returns whether the backbone has pretrained weights, from `backbone.source` or its own."""
    backbone_class = get_component_class(config, "backbone")
    return reads_backbone_source(config) or hasattr(backbone_class, "load_pretrained_params")


def loads_own_weights(config: ConfigDict) -> bool:
    return is_backbone_frozen(config) and not reads_backbone_source(config)


def reads_backbone_source(config: ConfigDict) -> bool:
    return getattr(get_component_class(config, "backbone"), "is_pretrained", False)


def is_slot_attention(config: ConfigDict) -> bool:
    """Returns whether keys such as `slots.init` and `slots.start` apply to the slot module."""
    return issubclass(get_component_class(config, "slots"), SlotAttention)


def has_pytorch_port(config: ConfigDict, section: str) -> bool:
    """A subclass does not inherit the port, since it may compute something else."""
    return vars(get_component_class(config, section)).get("has_pytorch_port", False)


def list_unported_components(config: ConfigDict) -> list[str]:
    sections = (section for section in BUILT_IN_BY_SECTION if not has_pytorch_port(config, section))
    return [describe_component(config, section) for section in sections]


def get_field_values(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(module, name) for name in _list_fields(type(module))}


def build_component(config: ConfigDict, section: str, **settings: Any) -> Any:
    """Returns the module that `section` names.

    Its fields come from its class's `read_config(section)`, if any, then from `settings`, where it
    has fields of those names, and last from `kwargs`.
    """
    component_class = get_component_class(config, section)
    field_names = _list_fields(component_class)
    kwargs = {name: _freeze_lists(value) for name, value in config[section].kwargs.items()}
    require_condition(
        kwargs.keys() <= set(field_names),
        f"{section}.kwargs has {sorted(kwargs.keys() - set(field_names))}, but the fields of "
        f"{describe_component(config, section)} are {field_names}.",
    )
    values = {name: value for name, value in settings.items() if name in field_names}
    if hasattr(component_class, "read_config"):
        values = component_class.read_config(config[section]) | values
    values |= kwargs
    missing = [
        field.name
        for field in dataclasses.fields(component_class)
        if field.default is field.default_factory is dataclasses.MISSING
        and field.name not in values
    ]
    require_condition(
        not missing, f"{describe_component(config, section)} needs {missing} in {section}.kwargs."
    )
    return component_class(**values)


def replace_fields[M: nn.Module](module: M, **values: Any) -> M:
    """Returns `module` with those of `values` for which it has a field."""
    field_names = _list_fields(type(module))
    return module.clone(**{name: value for name, value in values.items() if name in field_names})


def _list_fields(module_class: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(module_class) if f.name not in FLAX_FIELDS]


def _freeze_lists(value: Any) -> Any:
    """JSON has no tuples, and Flax's transformations need hashable fields."""
    if isinstance(value, Mapping):
        return {name: _freeze_lists(entry) for name, entry in value.items()}
    return tuple(map(_freeze_lists, value)) if isinstance(value, list | tuple) else value
