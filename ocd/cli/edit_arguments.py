"""The arguments of `ocd edit`, parsed and validated before the model is loaded."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

from ocd.errors import UserError

BACKGROUND = "background"
OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")

SlotSelector = int | tuple[int, int] | str  # a slot index, a pixel's x and y, or BACKGROUND


def parse_slot_selector(text: str) -> SlotSelector:
    if text == BACKGROUND:
        return text
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:,\s*(\d+)\s*)?", text)):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not an object. Give its number on the overlay, a pixel as X,Y, or "
            f"'{BACKGROUND}'"
        )
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def parse_swap(text: str) -> tuple[SlotSelector, SlotSelector]:
    target, colon, source = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("name both objects, as in --swap=2:4")
    return parse_slot_selector(target), parse_slot_selector(source)


@dataclass(frozen=True)
class Edits:
    remove: list[SlotSelector]
    extract: list[SlotSelector]
    add: list[SlotSelector]
    swap: list[tuple[SlotSelector, SlotSelector]]
    source: Path | None  # the image that `add` and `swap` take objects from
    background: Path | None
    emphasise: list[SlotSelector]
    weight: float

    def check_paths(self, image_path: Path, output_path: Path) -> None:
        if bool(self.add or self.swap) != bool(self.source):
            raise UserError("--add and --swap take an object of the --from image. Give both.")
        if not (self.remove or self.extract or self.source or self.background or self.emphasise):
            raise UserError(
                "Say what to change: --remove, --extract, --add, --swap, --background or "
                "--emphasise. `ocd segment` shows the objects' numbers."
            )
        if output_path.suffix.lower() not in OUTPUT_SUFFIXES or output_path.is_dir():
            raise UserError(
                f"--out must name a file that ends in one of: {', '.join(OUTPUT_SUFFIXES)}."
            )
        for path in filter(None, [image_path, self.source, self.background]):
            if not path.is_file():
                raise UserError(f"{path} does not exist, or is a directory. Give one image.")
