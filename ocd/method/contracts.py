"""Traces each component on shapes alone, and compares its outputs with its contract."""

from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from ocd.config.components import check_signature
from ocd.config.validation import require_condition
from ocd.errors import UserError, summarize_error
from ocd.method.components import CALL_SIGNATURES
from ocd.method.encoder import Encoder
from ocd.method.losses.objective import ModelOutputs
from ocd.method.method import Method
from ocd.models.denoisers.output import DenoiserOutput
from ocd.models.slot_attention import Slots

BATCH_SIZE = 2
Shape = tuple[int | str, ...]  # a string names an axis that may have any size


def trace_backbone(backbone: nn.Module, description: str, size: int) -> tuple[int, int, int]:
    """Returns the shape of the features of one image of `size` by `size` pixels."""
    images = _make_abstract_array(BATCH_SIZE, size, size, 3)
    features = _trace_module(backbone, description, "(images)", images)
    _check_shape(description, "features", features, (BATCH_SIZE, "y", "x", "c"))
    _, height, width, channels = features.shape
    # A square image gives a square grid, so this also detects channels-first features.
    require_condition(
        height == width,
        f"{description} must return features of shape ({BATCH_SIZE}, n, n, c) for images of shape "
        f"{images.shape}, but returns {features.shape}. The channels come last.",
    )
    return height, width, channels


def trace_slot_module(encoder: Encoder, description: str) -> int:
    """Returns the size of a slot's state, from which another image's slots can start."""
    feature_shape = encoder.feature_shape
    features = _make_abstract_array(BATCH_SIZE, *feature_shape)
    noise = _make_abstract_array(BATCH_SIZE, encoder.slot_count, encoder.slot_size)
    output = _trace_module(
        encoder.slot_attention, description, "(features, noise)", features, noise
    )
    state_size = encoder.out_size
    if isinstance(output, Slots):
        state_size = output.state.shape[-1]
        output = output.slots, output.attention
    require_condition(
        isinstance(output, tuple) and len(output) == 2,
        f"{description} must return (slots, attention), but returns {_describe_value(output)}.",
    )
    slot_axes = BATCH_SIZE, encoder.slot_count
    hint = "The axes are the batch, slots.count and slots.out_size."
    _check_shape(description, "slots", output[0], (*slot_axes, encoder.out_size), hint)
    hint = "The axes are the batch, slots.count and the features' height and width."
    _check_shape(description, "attention", output[1], (*slot_axes, *feature_shape[:2]), hint)
    return state_size


def check_decoder(method: Method, description: str) -> None:
    traits = method.decoder_traits
    inputs = jax.eval_shape(lambda: method.make_decoder_inputs(BATCH_SIZE))
    signature = CALL_SIGNATURES[traits.conditioning]
    # Editing and generation change the number of slots.
    other_inputs = jax.eval_shape(
        lambda: method.make_decoder_inputs(BATCH_SIZE, method.encoder.slot_count + 1)
    )
    output = _trace_module(
        method.denoiser, description, signature, *inputs, other_inputs=other_inputs
    )
    if not isinstance(output, DenoiserOutput):
        output = DenoiserOutput(output)
    height, width, channels = method.space.shape
    hint = f"That is the shape of the target, with latent={method.space.kind}."
    expected = BATCH_SIZE, height, width, channels
    _check_shape(description, "a prediction", output.prediction, expected, hint)
    mask_shape = BATCH_SIZE, method.encoder.slot_count, height, width
    if traits.returns_masks:
        hint = "It declares returns_masks, so it returns ocd.DenoiserOutput(prediction, masks)."
        _check_shape(description, "masks", output.masks, mask_shape, hint)
    if output.slot_predictions is not None:
        expected_shape = (*mask_shape, channels)
        _check_shape(description, "slot_predictions", output.slot_predictions, expected_shape)
    if traits.returns_cross_attention:
        require_condition(
            traits.uses_context, f"{description} has returns_cross_attention but no context."
        )
        token_count = inputs[-1].tokens.shape[1]
        for weights in output.cross_attention or [None]:
            _check_shape(
                description, "cross_attention", weights, (BATCH_SIZE, "y", "x", token_count)
            )


def check_loss_term(method: Method, key: str, description: str) -> None:
    term = method.loss_terms[key]
    encoder = method.encoder
    slot_axes = BATCH_SIZE, encoder.slot_count
    latents = _make_abstract_array(BATCH_SIZE, *method.space.shape)
    masks = _make_abstract_array(*slot_axes, *method.space.shape[:2])
    outputs = ModelOutputs(
        features=_make_abstract_array(BATCH_SIZE, *encoder.feature_shape),
        slots=_make_abstract_array(*slot_axes, encoder.out_size),
        attention=_make_abstract_array(*slot_axes, *encoder.feature_shape[:2]),
        prediction=latents,
        target=latents,
        masks=masks if method.returns_masks else None,
    )
    signature = f"(outputs, **losses.{key}.kwargs)"
    check_signature(term.function, description, signature, outputs, **term.kwargs)
    value = jax.eval_shape(term.compute_value, outputs)
    _check_shape(description, "a scalar", value, (), "Take the mean over the batch.")


def _trace_module(
    module: nn.Module, description: str, signature: str, *inputs: Any, other_inputs: Any = None
) -> Any:
    """Returns the output for `inputs`. The parameters must also serve `other_inputs`, if given."""
    check_signature(module.__call__, description, signature, *inputs)
    output, variables = jax.eval_shape(module.init_with_output, jax.random.key(0), *inputs)
    require_condition(
        variables.keys() <= {"params"},
        f"{description} has the variables {sorted(variables.keys() - {'params'})}, but only params "
        "are trained and saved. Use a layer without state, such as GroupNorm for BatchNorm.",
    )
    try:
        jax.eval_shape(module.apply, variables, *(other_inputs or inputs))
    except flax.errors.InvalidRngError as error:
        raise UserError(
            f"{description} needs a random key, as for dropout, but gets none."
        ) from error
    except flax.errors.ScopeParamShapeError as error:
        raise UserError(
            f"{description} must take any number of slots, but its parameters depend on "
            f"that number: {summarize_error(error)}"
        ) from error
    return output


def _check_shape(description: str, name: str, value: Any, expected: Shape, hint: str = "") -> None:
    is_valid = (
        isinstance(value, jax.ShapeDtypeStruct)
        and jnp.issubdtype(value.dtype, jnp.floating)
        and value.ndim == len(expected)
        and all(isinstance(e, str) or e == a for e, a in zip(expected, value.shape, strict=True))
    )
    require_condition(
        is_valid,
        f"{description} must return {name} of shape ({', '.join(map(str, expected))}) in floating "
        f"point, but returns {_describe_value(value)}. {hint}".rstrip(),
    )


def _describe_value(value: Any) -> str:
    if isinstance(value, jax.ShapeDtypeStruct):
        return f"{value.dtype} of shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def _make_abstract_array(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
