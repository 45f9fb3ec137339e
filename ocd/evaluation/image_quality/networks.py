"""Loads the pretrained networks of the image quality metrics."""

import logging
from typing import Any

from ocd.config.validation import require_condition
from ocd.errors import UserError
from ocd.evaluation.image_quality.dinov2_features import SOURCE, Dinov2
from ocd.evaluation.request import GENERATION, EvaluationRequest

METRIC_NAMES = {"dinov2": "DINOv2 distances", "inception": "FID, KID or IS", "lpips": "LPIPS"}
INSTALL_COMMAND = 'pip install ".[metrics]"'

log = logging.getLogger(__name__)


def load_networks(request: EvaluationRequest, size: int) -> dict[str, Any]:
    """Returns networks by name. A load failure raises if it was requested, and otherwise warns."""
    requested_names = request.named_networks
    networks = {}
    sources = {
        "dinov2": request.dinov2,
        "inception": request.inception_weights,
        "lpips": request.lpips_weights,
    }
    for name, source in sources.items():
        if (requested_names is not None and name not in requested_names) or (
            name == "lpips" and "reconstruction" not in request.requested_metrics
        ):
            continue
        try:
            networks[name] = _load_network(name, source, size)
        except UserError as error:
            if requested_names or source:
                raise
            log.warning("There will be no %s. %s", METRIC_NAMES[name], error)
    require_condition(
        bool(networks.keys() - {"lpips"}) or not set(GENERATION) & set(request.requested_metrics),
        "Generation is scored on the features of dinov2 or inception, and neither is available.",
    )
    return networks


def _load_network(name: str, source: Any, size: int) -> Any:
    if name == "dinov2":
        return Dinov2(source or SOURCE)
    try:
        import torch_fidelity  # noqa: F401 (it is the extra's, so torch is not imported in vain)

        from ocd.pytorch import perceptual
    except (ImportError, RuntimeError) as error:  # the second, from another torch's torchvision
        raise UserError(f"{name} needs the metrics extra: {INSTALL_COMMAND} ({error}).") from error
    if name == "inception":
        return perceptual.Inception(source)
    require_condition(
        size >= perceptual.MIN_LPIPS_SIZE, f"Images of {size} px are too small for LPIPS."
    )
    return perceptual.Lpips(source)
