"""The splits of datasets that come with numbered images, and no list of them."""

from collections.abc import Container, Sequence
from pathlib import Path

from ocd.errors import UserError


def select_downloaded_range[T](
    official: Sequence[T], found: Container[T], split: str, root: Path, layout: str
) -> Sequence[T]:
    """Returns `official` from its first to its last `found` entry, with gaps, to report them."""
    if not (indices := [index for index, number in enumerate(official) if number in found]):
        raise UserError(f"{root} has no image of the {split} split. {layout}")
    return official[indices[0] : indices[-1] + 1]
