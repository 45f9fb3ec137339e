"""Scoring and loading, as they are usually written for PyTorch."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, Dataset

from benchmarks import synthetic_data
from benchmarks.speed.measure import Settings, Task


def compute_fg_ari(true: Tensor, predicted: Tensor) -> float:
    table = (one_hot(true).float()[:, 1:].T @ one_hot(predicted).float()).double()
    joint_pairs, true_pairs, predicted_pairs, total_pairs = (
        (x * (x - 1)).sum() for x in (table, table.sum(1), table.sum(0), table.sum())
    )
    expected = true_pairs * predicted_pairs / total_pairs
    return float((joint_pairs - expected) / ((true_pairs + predicted_pairs) / 2 - expected))


def compute_ious(true: Tensor, predicted: Tensor, first_label: int) -> np.ndarray:
    a, b = one_hot(true).float()[:, first_label:, None], one_hot(predicted).float()[:, None]
    intersections = (a * b).sum(0)
    return (intersections / (a.sum(0) + b.sum(0) - intersections).clamp(min=1)).cpu().numpy()


def compute_mbo(true: Tensor, predicted: Tensor) -> float:
    return compute_ious(true, predicted, first_label=1).max(1).mean()


def compute_miou(true: Tensor, predicted: Tensor) -> float:
    ious = compute_ious(true, predicted, first_label=0)
    return ious[linear_sum_assignment(ious, maximize=True)].sum() / len(ious)


def prepare_scores(settings: Settings, _: Path) -> Task:
    """As in CODA's code, each of five metrics masks the overlaps and makes its own one-hots."""
    images = []
    for truth, predicted in synthetic_data.generate_mask_pairs(settings.batch_size):
        assert truth.classes is not None
        classes = np.append(0, truth.classes)[truth.instances]
        masks = (torch.tensor(x).long().ravel() for x in (truth.instances, classes, predicted))
        images.append((*masks, torch.tensor(truth.overlap).ravel()))

    def run_once() -> float:
        values = []
        for instances, classes, predicted, overlap in images:
            metrics = [
                (compute_fg_ari, instances),
                *((f, x) for f in (compute_mbo, compute_miou) for x in (instances, classes)),
            ]
            for compute_metric, true in metrics:
                masked = predicted.masked_fill(overlap, predicted.max() + 1)
                values.append(100 * compute_metric(true.masked_fill(overlap, 0), masked))
        return float(np.mean(values))

    return Task(run_once, len(images))


class PhotoDataset(Dataset):
    def __init__(self, paths: list[Path], size: int) -> None:
        self.paths = paths
        self.size = size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        size = self.size
        width, height = (round(length * size / min(image.size)) for length in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.array(image.crop((left, top, left + size, top + size)))
        tensor = torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float() / 127.5 - 1
        return tensor.flip(2) if torch.rand(()) < 0.5 else tensor


def prepare_loader(settings: Settings, directory: Path) -> Task:
    photos = PhotoDataset(
        synthetic_data.write_coco_dataset(directory, settings.batch_size), settings.size
    )
    batches = DataLoader(photos, synthetic_data.LOADER_BATCH_SIZE, shuffle=True, num_workers=2)
    return Task(lambda: sum(map(len, batches)), len(photos))
