"""Slot Attention, under the names of the CODA authors' checkpoints."""

import math

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from ocd.config.schema.constants import CLUSTER_INITIALIZATIONS
from ocd.errors import UserError


class SlotAttention(nn.Module):
    def __init__(
        self,
        channels: int,
        count: int,
        size: int,
        hidden: int,
        out_size: int,
        iterations: int,
        start: str,
        bi_level: bool,
        epsilon: float,
    ) -> None:
        super().__init__()
        self.iterations, self.bi_level, self.epsilon = iterations, bi_level, epsilon
        self.pos = nn.ModuleDict({"projection": nn.Conv2d(4, channels, 1)})
        self.in_layer_norm, self.norm_inputs = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.in_mlp = _make_mlp(channels, channels)
        self.count, self.size, self.start = count, size, start
        if start not in CLUSTER_INITIALIZATIONS:
            self.slot_mu = nn.Parameter(torch.zeros(1, count if start == "learned" else 1, size))
        if start == "gaussian":
            self.slot_log_sigma = nn.Parameter(torch.zeros(1, 1, size))
        self.norm_slots, self.norm_mlp, self.out_layer_norm = (nn.LayerNorm(size) for _ in range(3))
        self.project_q = nn.Linear(size, size, bias=False)
        self.project_k, self.project_v = (nn.Linear(channels, size, bias=False) for _ in range(2))
        self.gru, self.mlp = nn.GRUCell(size, size), _make_mlp(size, hidden)
        self.out_linear = nn.Linear(size, out_size)

    def forward(
        self, features: Float[Tensor, "b c h w"], noise: Float[Tensor, "#b k s"]
    ) -> tuple[Float[Tensor, "b k d"], Float[Tensor, "b k h w"]]:
        """Returns the slots and the last iteration's attention. `noise` sets the slot count."""
        batch, _, height, width = features.shape
        if noise.shape[2:] != (self.size,) or len(noise) not in (1, batch) or not noise.shape[1]:
            raise UserError(
                f"noise has the shape {list(noise.shape)}. Give [1 or {batch}, slots, "
                f"{self.size}], with at least one slot."
            )
        centres = ((torch.arange(n).to(features) + 0.5) / n for n in (height, width))
        grid_y, grid_x = torch.meshgrid(*centres, indexing="ij")
        x = features + self.pos["projection"](torch.stack([grid_y, grid_x, 1 - grid_y, 1 - grid_x]))
        x = self.norm_inputs(self.in_mlp(self.in_layer_norm(rearrange(x, "b c h w -> b (h w) c"))))
        keys, values = self.project_k(x), self.project_v(x)

        initial_slots = self._initialize_slots(x.unflatten(1, (height, width)), noise)
        initial_slots = initial_slots.expand(batch, -1, -1)
        slots = initial_slots
        for index in range(self.iterations):
            if self.bi_level and index == self.iterations - 1:
                slots = slots.detach() + (initial_slots - initial_slots.detach())
            queries = self.project_q(self.norm_slots(slots)) * slots.shape[-1] ** -0.5
            attention = einsum(queries, keys, "b k s, b n s -> b k n").softmax(dim=1)
            weights = attention + self.epsilon
            means = weights @ values / weights.sum(-1, keepdim=True)
            slots = self.gru(means.flatten(0, 1), slots.flatten(0, 1)).view_as(means)
            slots = slots + self.mlp(self.norm_mlp(slots))
        return self.out_linear(self.out_layer_norm(slots)), attention.unflatten(2, (height, width))

    def _initialize_slots(
        self, inputs: Float[Tensor, "b h w c"], noise: Float[Tensor, "#b k s"]
    ) -> Float[Tensor, "#b k s"]:
        """Returns the initial slots, as in ocd/models/slot_attention.py."""
        count = noise.shape[1]
        if self.start in CLUSTER_INITIALIZATIONS:
            random_walk = self.start == "random_walk"
            assignments = torch.stack(
                [cluster_by_average_linkage(grid, count, random_walk) for grid in inputs.detach()]
            )
            return (
                assignments @ inputs.flatten(1, 2) / assignments.sum(-1, keepdim=True).clamp(min=1)
            )
        if self.start == "gaussian":
            return self.slot_mu + self.slot_log_sigma.exp() * noise
        # Slots past the trained number are sampled from a Gaussian fitted to the learned ones.
        extra = self.slot_mu.mean(1) + self.slot_mu.std(1, correction=0) * noise[:, self.count :]
        return torch.cat([self.slot_mu[:, :count].expand(len(noise), -1, -1), extra], dim=1)


def cluster_by_average_linkage(
    features: Float[Tensor, "h w c"], count: int, random_walk: bool = False
) -> Float[Tensor, "k n"]:
    """Returns the one-hot assignments to `count` clusters, as in ocd/models/clusters.py."""
    x = features.flatten(0, 1)
    grid_size = max(8, math.isqrt(2 * count) + 1)
    means = F.interpolate(
        features.permute(2, 0, 1)[None], grid_size, mode="bilinear", antialias=True
    )
    means = means[0].flatten(1).T
    for _ in range(2):
        nearest = (x @ means.T - (means**2).sum(1) / 2).argmax(1)
        assignments = F.one_hot(nearest, grid_size**2).T.to(x)
        means = assignments @ x / assignments.sum(1, keepdim=True).clamp(min=1)
    if random_walk:
        x = assignments.T @ _embed_by_random_walk(features, assignments)
    # A fixed number of iterations, of which the last may merge nothing, suits `torch.export`.
    indices = torch.arange(grid_size**2, device=x.device)[:, None]
    for _ in range(grid_size**2 - count):
        sizes = assignments.sum(1)
        means = assignments @ x / sizes.clamp(min=1)[:, None]
        similarity = (means @ means.T).masked_fill(sizes.outer(sizes).triu(1) == 0, -torch.inf)
        best_pair = similarity.argmax()
        is_target = (indices == best_pair // grid_size**2).to(x)
        is_source = (indices == best_pair % grid_size**2).to(x)
        moved = (is_target - is_source) * (is_source.T @ assignments)
        assignments = assignments + ((sizes > 0).sum() > count) * moved
    return assignments[assignments.sum(1).argsort(descending=True, stable=True)[:count]]


def _embed_by_random_walk(
    features: Float[Tensor, "h w c"], assignments: Float[Tensor, "m n"]
) -> Float[Tensor, "m m"]:
    """Returns the description of each fragment, as in ocd/models/random_walk.py."""
    height, width, _ = features.shape
    y_positions, x_positions = (torch.arange(n).to(features) / n for n in (height, width))
    y_kernel, x_kernel = (
        (-((p[:, None] - p) ** 2) / (2 * 0.1**2)).exp() for p in (y_positions, x_positions)
    )
    blurred = y_kernel @ assignments.unflatten(1, (height, width)) @ x_kernel
    means = F.normalize(assignments @ features.flatten(0, 1), dim=1)
    weights = blurred.flatten(1) @ assignments.T * (30 * (means @ means.T - 1)).exp()
    return F.normalize(weights, p=1, dim=1).matrix_power(4).sqrt()


def _make_mlp(size: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(size, hidden), nn.ReLU(), nn.Linear(hidden, size))
