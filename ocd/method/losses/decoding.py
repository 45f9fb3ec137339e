"""The decoder's mean squared error: the denoising loss, and DINOSAUR's reconstruction loss."""

from ocd.diffusion.objectives import compute_denoising_error
from ocd.method.losses.objective import ModelOutputs, Scalar


def compute_decoding_loss(outputs: ModelOutputs) -> Scalar:
    """Returns CODA's equation 1, or DINOSAUR's reconstruction loss."""
    return compute_denoising_error(outputs.prediction, outputs.target).mean()


def compute_unconditional_loss(outputs: ModelOutputs) -> Scalar:
    """The unconditional denoiser shares no parameter, so this changes no other gradient."""
    assert outputs.unconditional_prediction is not None
    return compute_denoising_error(outputs.unconditional_prediction, outputs.target).mean()
