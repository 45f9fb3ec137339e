"""An image as slots, the masks that go with them, and the edits that make new scenes of it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from ocd.config.defaults import DEFAULT_EMPHASIS_WEIGHT
from ocd.config.validation import (
    MAX_GUIDANCE,
    MAX_SEED,
    MAX_SLOTS,
    check_integer,
    check_range,
    require_condition,
)
from ocd.masks import resize

Slot = int | Int[np.ndarray, "*b"]  # a slot's number; for a batch, one for all or one for each
UNEDITED: Any = None
NON_ARRAY_FIELDS = ("size", "merging")
DUPLICATE_CORRELATION = 0.9  # slots whose masks correlate more than this are on one object
MAX_MASK_BYTES = 4 * 2**30


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """An image's slots and masks, as `Model.encode` returns them.

    A batched scene has a leading batch axis on every array, and `scene[i]` is one image's. A scene
    is immutable: an edit returns a new one, in which the slots keep their indices. An edit applies
    to the given slot and to any other slot with the same mask.

    Example:
        >>> scene = model.encode("photo.jpg")
        >>> pixels = model.generate(scene.without(scene.at(40, 60)))
    """

    slots: Float[np.ndarray, "*b k d"]
    attention: Float[np.ndarray, "*b k h w"]  # on the backbone's grid, or finer if refined
    state: Float[np.ndarray, "*b k s"]  # what `encode(..., start=scene)` starts from
    size: tuple[int, int]  # the image's height and width
    present: Bool[np.ndarray, "*b k"] = UNEDITED  # the slots that condition generation
    emphasis: Float[np.ndarray, "*b k"] = UNEDITED
    edited: Bool[np.ndarray, "*b h w"] = UNEDITED  # where the image is meant to change
    merging: bool = False  # whether it was encoded with slots="auto"

    def __post_init__(self) -> None:
        *batch, slot_count, height, width = np.shape(self.attention)
        defaults = {
            "present": np.ones((*batch, slot_count), bool),
            "emphasis": np.zeros((*batch, slot_count), np.float32),
            "edited": np.zeros((*batch, height, width), bool),
        }
        for name, value in self._get_arrays().items():
            array = np.array(defaults[name] if value is UNEDITED else value)
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    @cached_property
    def masks(self) -> Float[np.ndarray, "*b k H W"]:
        """Soft masks at the image's size. They sum to 1 over the slots, removed ones included."""
        shape = (*self.attention.shape[:-2], *self.size)
        require_condition(
            (byte_count := 4 * math.prod(shape)) <= MAX_MASK_BYTES,
            f"scene.masks would have the shape {list(shape)} and take {byte_count / 2**30:.1f} "
            f"GiB, over the limit of {MAX_MASK_BYTES / 2**30:g} GiB. Use scene.labels, "
            "scene.attention, or the masks of one image at a time.",
        )
        upsampled = np.empty(shape, np.float32)
        for index in np.ndindex(shape[:-2]):  # one at a time, to bound the temporary arrays
            upsampled[index] = resize.upsample_masks(self.attention[index], self.size)
        return upsampled

    @property
    def labels(self) -> UInt8[np.ndarray, "*b H W"]:
        """The index of the slot with the largest mask value at each pixel."""
        return self._slot_labels

    @cached_property
    def _slot_labels(self) -> UInt8[np.ndarray, "*b H W"]:
        return resize.compute_labels(self.attention, self.size)

    @property
    def background(self) -> Slot:
        """The present slot that covers most of the image's border, whose top edge counts twice.

        Of slots that tie, it is the largest.
        """
        masks = self._compute_hard_masks()
        edges = masks[..., 0, :], masks[..., 0, :], masks[..., -1, :], masks[..., 0], masks[..., -1]
        border = sum(edge.mean(axis=-1) for edge in edges)
        scores = np.where(self.present, border + 1e-6 * masks.mean(axis=(-2, -1)), -1)
        return _unwrap_scalar(scores.argmax(axis=-1))

    def at(self, x: int, y: int) -> Slot:
        """Returns the index of the slot at a pixel.

        Args:
            x: The distance from the left edge, in pixels.
            y: The distance from the top edge.

        Example:
            >>> slot = scene.at(40, 60)
        """
        height, width = self.size
        require_condition(
            0 <= x < width and 0 <= y < height,
            f"The position {x},{y} is outside the image, which is {width} wide and {height} high.",
        )
        return _unwrap_scalar(self._slot_labels[..., int(y), int(x)])

    def without(self, *slots: Slot) -> "Scene":
        """Returns the scene with slots removed.

        Args:
            *slots: The indices to remove.

        Example:
            >>> edited = scene.without(1, 2)
        """
        return self._keep_slots(~self._include_duplicates(self._select_slots(*slots)))

    def only(self, *slots: Slot) -> "Scene":
        """Returns the scene with all other slots removed.

        Args:
            *slots: The indices to keep.

        Example:
            >>> edited = scene.only(1, scene.background)
        """
        return self._keep_slots(self._include_duplicates(self._select_slots(*slots)))

    def emphasise(self, slot: Slot, weight: float = DEFAULT_EMPHASIS_WEIGHT) -> "Scene":
        """Returns the scene with extra guidance towards a slot, in that slot's region only.

        Args:
            slot: The slot's index.
            weight: The guidance weight.

        Example:
            >>> edited = scene.emphasise(1, weight=2)
        """
        check_range("The emphasis", weight, -MAX_GUIDANCE, MAX_GUIDANCE)
        selected = self._include_duplicates(self._select_slots(slot))
        emphasis = np.where(selected, np.float32(weight), self.emphasis)
        return replace(self, emphasis=emphasis, edited=self.edited | self._compute_region(selected))

    def add(self, other: "Scene", theirs: Slot) -> "Scene":
        """Returns the scene with a slot of another scene appended.

        Args:
            other: The source scene.
            theirs: The slot's index in `other`.

        Example:
            >>> edited = scene.add(other, 2)
        """
        slot_count = self.slots.shape[-2]
        check_range("The number of slots", slot_count + 1, 1, MAX_SLOTS)
        padding = [(0, 0)] * (self.slots.ndim - 2) + [(0, 1), (0, 0), (0, 0)]
        per_slot = {name: x for name, x in self._get_arrays().items() if name != "edited"}
        padded: dict[str, Any] = {
            name: np.pad(x, padding[: x.ndim]) for name, x in per_slot.items()
        }
        return replace(self, **padded)._insert_slot(
            np.arange(slot_count + 1) == slot_count, other, theirs
        )

    def swap(self, ours: Slot, other: "Scene", theirs: Slot) -> "Scene":
        """Returns the scene with a slot replaced. The new object keeps its position in `other`.

        Args:
            ours: The index of the slot to replace.
            other: The source scene.
            theirs: The replacement's index in `other`.

        Example:
            >>> edited = scene.swap(1, other, 2)
        """
        return self._insert_slot(self._select_slots(ours), other, theirs)

    def with_background(self, other: "Scene") -> "Scene":
        """Returns the scene with its background slot replaced.

        Args:
            other: The scene whose background is used.

        Example:
            >>> edited = scene.with_background(other)
        """
        return self.swap(self.background, other, other.background)

    def __getitem__(self, index: int | slice) -> "Scene":
        if self.slots.ndim == 2:
            raise TypeError("This scene is of one image, not a batch. Index scene.slots instead.")
        return replace(self, **{name: x[index] for name, x in self._get_arrays().items()})

    def __iter__(self) -> Iterator["Scene"]:
        return (self[index] for index in range(len(self.slots)))

    def __repr__(self) -> str:
        return f"Scene(slots={self.slots.shape}, size={self.size})"

    def _get_arrays(self) -> dict[str, Any]:
        return {
            f.name: getattr(self, f.name) for f in fields(self) if f.name not in NON_ARRAY_FIELDS
        }

    def _compute_hard_masks(self) -> Bool[np.ndarray, "*b k h w"]:
        indices = np.arange(self.slots.shape[-2])[:, None, None]
        return self.attention.argmax(axis=-3, keepdims=True) == indices

    def _compute_region(self, selected: Bool[np.ndarray, "*b k"]) -> Bool[np.ndarray, "*b h w"]:
        return (self._compute_hard_masks() & selected[..., None, None]).any(axis=-3)

    def _select_slots(self, *slots: Slot) -> Bool[np.ndarray, "*b k"]:
        *batch, slot_count = self.present.shape
        selected = np.zeros_like(self.present)
        for slot in map(np.asarray, slots):
            require_condition(
                slot.dtype.kind in "iu" and slot.shape in [(), tuple(batch)],
                f"{slot} is not a slot's number. Give each as an argument, as in without(1, 2).",
            )
            require_condition(
                bool(np.all((slot >= 0) & (slot < slot_count))),
                f"There is no slot {slot}: this scene's are 0 to {slot_count - 1}.",
            )
            selected |= slot[..., None] == np.arange(slot_count)
        return selected

    def _include_duplicates(self, selected: Bool[np.ndarray, "*b k"]) -> Bool[np.ndarray, "*b k"]:
        """Adds slots that duplicate `selected`, which would otherwise still generate the object."""
        flat = self.attention.reshape(*selected.shape, -1)
        centred = flat - flat.mean(axis=-1, keepdims=True)
        normalized = centred / (np.linalg.norm(centred, axis=-1, keepdims=True) + 1e-4)
        is_duplicate = normalized @ normalized.swapaxes(-1, -2) > DUPLICATE_CORRELATION
        return selected | (is_duplicate & selected[..., None]).any(axis=-2)

    def _keep_slots(self, kept: Bool[np.ndarray, "*b k"]) -> "Scene":
        present = self.present & kept
        require_condition(
            bool(present.any(axis=-1).all()), "This edit leaves no slot. Keep at least one."
        )
        return replace(self, present=present, edited=self.edited | self._compute_region(~present))

    def _insert_slot(
        self, target: Bool[np.ndarray, "*b k"], other: "Scene", source_slot: Slot
    ) -> "Scene":
        require_condition(
            isinstance(other, Scene)
            and other.slots.shape[-1] == self.slots.shape[-1]
            and other.slots.shape[:-2] in [(), self.slots.shape[:-2]],
            "Give a scene from the same model's encode, of one image or of as many as this one.",
        )
        selected = other._select_slots(source_slot)
        grid = self.attention.shape[-2:]

        def insert_values(target_values: np.ndarray, source_values: np.ndarray) -> np.ndarray:
            taken = (source_values * selected[..., None]).sum(axis=-2, keepdims=True)
            return np.where(target[..., None], taken, target_values)

        # An object's mask is laid over the others. A background stays behind them.
        replaced = self._include_duplicates(target)
        in_front = ~(replaced & self._select_slots(self.background)).any(axis=-1, keepdims=True)
        foreground = other._include_duplicates(selected) & in_front
        other = replace(other, attention=resize.upsample_masks(other.attention, grid))
        coverage = (other.attention * foreground[..., None, None]).sum(axis=-3, keepdims=True)
        return replace(
            self,
            slots=insert_values(self.slots, other.slots),
            state=insert_values(self.state, other.state),
            attention=self.attention * (1 - coverage) + target[..., None, None] * coverage,
            present=self.present & ~replaced | target,
            emphasis=np.where(target, np.float32(0), self.emphasis),
            edited=self.edited | self._compute_region(replaced) | other._compute_region(foreground),
        )


def _unwrap_scalar(indices: np.ndarray) -> Slot:
    return indices if indices.ndim else int(indices)


def make_scene_from_slots(
    slots: Float[np.ndarray, "k d"],
    state: Float[np.ndarray, "k s"],
    size: tuple[int, int],
    background: int = 0,
) -> Scene:
    """Returns a scene with no source image, whose masks only identify the background slot."""
    return Scene(
        slots, np.eye(len(slots), dtype=np.float32)[background, :, None, None], state, size
    )


def unbatch_scenes(scenes: Scene | Iterable[Scene]) -> list[Scene]:
    """Returns each image's scene, from one scene or several, any of which may be batched."""
    scene_list = [scenes] if isinstance(scenes, Scene) else list(scenes)
    require_condition(
        bool(scene_list) and all(isinstance(scene, Scene) for scene in scene_list),
        "Give a scene, as model.encode(image) returns it, or a list of scenes.",
    )
    return [
        single for scene in scene_list for single in (scene if scene.slots.ndim == 3 else [scene])
    ]


def mix(scenes: Scene | Iterable[Scene], seed: int = 0) -> Scene:
    """Returns a scene with one background, whose slot at each index is from a random scene.

    Args:
        scenes: The scenes of at least two images, with equal slot counts.
        seed: Seed of the choice of slots.

    Example:
        >>> pixels = model.generate(ocd.mix([first, second], seed=1))
    """
    check_integer("seed", seed, 0, MAX_SEED)
    pool = unbatch_scenes(scenes)
    require_condition(
        len(pool) > 1 and len({scene.slots.shape for scene in pool}) == 1,
        "Mixing takes at least two images' scenes, of one model and with as many slots each.",
    )
    rng = np.random.default_rng(seed)
    slot_count = len(pool[0].slots)
    queue = [pool[i] for i in rng.permutation(len(pool))[:slot_count]]
    background = int(queue[0].background)
    source_scenes = {}
    # Scenes are chosen round-robin, so that no image gives all the slots.
    for index in sorted(rng.permutation(slot_count).tolist(), key=lambda n: n != background):
        source_scene = next(s for s in queue if (s.background == index) == (index == background))
        source_scenes[index] = source_scene
        queue.append(queue.pop(queue.index(source_scene)))
    slots, state, present = (
        np.stack([getattr(source_scenes[index], name)[index] for index in range(slot_count)])
        for name in ("slots", "state", "present")
    )
    return make_scene_from_slots(
        slots, state, source_scenes[background].size, background
    )._keep_slots(present)
