"""The metrics that a training step logs."""

import jax.numpy as jnp

from ocd.diffusion.objectives import compute_denoising_error
from ocd.method.losses.contrastive import Contrastive
from ocd.method.losses.objective import LossTerm, ModelOutputs, Scalar, sum_terms
from ocd.method.random_inputs import RandomInputs

Metrics = dict[str, Scalar]


def compute_step_metrics(
    terms: dict[str, LossTerm],
    values: Metrics,
    outputs: ModelOutputs,
    random_inputs: RandomInputs,
    contrastive: Contrastive,
    dropout: float,
) -> Metrics:
    """Returns the metrics of a step whose `terms` have `values`."""
    # The unconditional denoiser is a second model, so `loss` leaves it out.
    model_values = {key: value for key, value in values.items() if key != "unconditional"}
    metrics = {"loss": sum_terms(terms, model_values)}
    metrics |= {f"loss/{key}": value.astype(jnp.float32) for key, value in values.items()}
    metrics |= {
        f"error_{key}": values[key] for key in ("distillation", "unconditional") if key in values
    }
    errors = compute_denoising_error(outputs.prediction, outputs.target)
    if len(model_values) > 1:
        metrics["error"] = errors.mean()
    if outputs.negative_error is not None:
        # A dropped image's positive pass has no slots, so it adds 0. The divisor keeps Δ unbiased.
        dropped, positive_error = contrastive.subsample_batch(
            (random_inputs.dropped, errors), random_inputs.column
        )
        deltas = jnp.where(dropped, 0, positive_error - outputs.negative_error)
        metrics["error_negative"] = outputs.negative_error.mean()
        metrics["delta"] = (deltas / (1 - dropout)).mean()
    return metrics
