"""Inception and LPIPS, from the packages that the papers' metrics were computed with."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, UInt8

from ocd.data.images import to_image_batch
from ocd.errors import UserError

INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"
ALEXNET_FILE = "alexnet-owt-7be5be79.pth"
CHECKSUMS = {
    INCEPTION_FILE: "6726825d0af5f729cebd5821db510b11",
    ALEXNET_FILE: "7be5be79",
}  # SHA-256
BATCH_SIZE = 32
MIN_LPIPS_SIZE = 31  # AlexNet's pooled output is empty for smaller images

ImageBatch = UInt8[np.ndarray, "n h w 3"]


class Inception:
    """torch-fidelity's Inception network, which torchmetrics also uses.

    Args:
        weights: A local copy of its weights file. By default the file is downloaded.

    Example:
        features = Inception()(images)["features"]
    """

    identity = INCEPTION_FILE

    def __init__(self, weights: Any = None) -> None:
        with _use_local_weights(INCEPTION_FILE, weights, "--inception_weights"):
            from torch_fidelity import FeatureExtractorInceptionV3

            layers = ["2048", "logits_unbiased"]
            self._network = FeatureExtractorInceptionV3("inception", layers).to(_get_device())

    @torch.inference_mode()
    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        features, logits = zip(*map(self._network, _iterate_batches(images)), strict=True)
        return {
            "features": _concatenate_to_numpy(features),
            "logits": _concatenate_to_numpy(logits),
        }


class Lpips:
    """torchmetrics' LPIPS with AlexNet, as in CODA's code.

    Args:
        weights: A local copy of torchvision's AlexNet file. By default the file is downloaded.

    Example:
        distances = Lpips()(images, generated_images)
    """

    identity = ALEXNET_FILE

    def __init__(self, weights: Any = None) -> None:
        with _use_local_weights(ALEXNET_FILE, weights, "--lpips_weights"):
            from torchmetrics.functional.image import lpips

            network = lpips._NoTrainLpips(pretrained=False, net="alex")
        # torchmetrics would load its own linear layers with weights_only, which PyTorch refuses
        # for their old format. The file is part of that package, so it is as trusted as its code.
        path = Path(lpips.__file__).with_name("lpips_models") / "alex.pth"
        network.load_state_dict(torch.load(path, "cpu", weights_only=False), strict=False)
        self._network = network.eval().to(_get_device())

    @torch.inference_mode()
    def __call__(self, images: ImageBatch, generated_images: ImageBatch) -> Float[np.ndarray, " n"]:
        shape = np.shape(images)
        if shape != np.shape(generated_images) or min(shape[1:3]) < MIN_LPIPS_SIZE:
            raise UserError(f"LPIPS needs pairs of one size, of at least {MIN_LPIPS_SIZE} px.")
        pairs = zip(_iterate_batches(images), _iterate_batches(generated_images), strict=True)
        return _concatenate_to_numpy(
            [self._network(x / 255, y / 255, normalize=True) for x, y in pairs]
        ).ravel()


@contextmanager
def _use_local_weights(name: str, weights: Any, flag: str) -> Iterator[None]:
    """Exposes the file `weights` as torch.hub's cached download `name`, if its checksum matches.

    The checksum rules out random weights, and a pickle that would run code.
    """
    hub_directory = torch.hub.get_dir()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if weights:
            with (path := Path(weights).expanduser().absolute()).open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            if not checksum.startswith(CHECKSUMS[name]):
                raise UserError(f"{path} is not a copy of {name}: its checksum differs.")
            Path(temporary_directory, "checkpoints").mkdir()
            Path(temporary_directory, "checkpoints", name).symlink_to(path)
            torch.hub.set_dir(temporary_directory)
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{name} could not be downloaded ({error}). Give a copy of it as {flag}."
            ) from error
        finally:
            torch.hub.set_dir(hub_directory)


def _get_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _iterate_batches(images: ImageBatch) -> Iterator[Any]:
    for batch in torch.tensor(to_image_batch(images)).permute(0, 3, 1, 2).split(BATCH_SIZE):
        yield batch.to(_get_device())


def _concatenate_to_numpy(tensors: Any) -> np.ndarray:
    return torch.cat(tensors).cpu().numpy()
