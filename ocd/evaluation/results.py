"""An evaluation's metrics: their summary, table and files."""

import csv
import io
import json
import logging
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import ocd
from ocd.evaluation.segmentation.protocol import MASK_PREFIXES, TITLES, Scores, average_over_images
from ocd.outputs.directory import OutputConflictError, OutputDirectory
from ocd.storage import hash_json

FORMAT_VERSION = 1
UNVERIFIED = "Not verified as held out: the model has no complete record of its training images."
IMAGE_METRIC_TITLES = {
    "mse": "MSE",
    "mse_mean_colour": "MSE, mean colour",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "lpips": "LPIPS",
    "fid": "FID",
    "kid": "KID x 1000",
    "is": "IS",
    "is_groups_of_10": "IS, groups of 10",
    "fd_dinov2": "Fréchet, DINOv2",
    "kd_dinov2": "Kernel, DINOv2",
}
DETECTION_TITLES = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "AP, small",
    "ap_medium": "AP, medium",
    "ap_large": "AP, large",
    "ar1": "AR1",
    "ar10": "AR10",
    "ar100": "AR100",
}
VIDEO_TITLES = {"fg_ari": "FG-ARI", "mbo": "mBO"}
IMAGE_METRIC_PREFIXES = {
    "reconstruction": "",
    "composed": "composed_",
    "single slots": "single_slot_",
    "concept library": "sampled_",
}

log = logging.getLogger(__name__)


@dataclass
class SeedMetrics:
    """The metrics of one seed."""

    per_image: list[Scores]
    overall: Scores = field(default_factory=dict)  # those that only a set of images has
    unannotated_count: int = 0  # of the images that the detection metrics leave out

    def merge_metrics(self, other: "SeedMetrics") -> None:
        pairs = zip(self.per_image, other.per_image, strict=True)
        self.per_image = [old | new for old, new in pairs]
        self.overall |= other.overall
        self.unannotated_count = max(self.unannotated_count, other.unannotated_count)


@dataclass(frozen=True)
class Results:
    protocol: dict[str, Any]  # has `dataset` and `split`, and all else that the metrics depend on
    names: list[str]
    by_seed: dict[int, SeedMetrics]
    paper: Scores = field(default_factory=dict)

    def summarize_scores(self) -> Scores:
        """Returns means over seeds and, for several seeds, standard deviations as `<key>_std`.

        The standard deviation of a metric that is the same for every seed is exactly 0.
        """
        runs = list(self._compute_seed_scores().values())
        constant_keys = self._find_constant_keys()
        summary: Scores = {"images": len(self.names)}
        if video_count := self.protocol.get("videos"):
            summary["videos"] = video_count
        for key in runs[0]:
            values = [run[key] for run in runs]
            summary[key] = float(values[0] if key in constant_keys else np.mean(values))
            if len(runs) > 1:
                summary[f"{key}_std"] = (
                    0.0 if key in constant_keys else float(np.std(values, ddof=1))
                )
        if excluded_count := self.protocol.get("excluded_images"):
            summary["excluded_images"] = excluded_count
        metrics = next(iter(self.by_seed.values()))
        unscored_count = sum(np.isnan(row.get("fg_ari", 0)) for row in metrics.per_image)
        if unannotated_count := metrics.unannotated_count or unscored_count:
            summary["unannotated_images"] = int(unannotated_count)
        return summary

    def format_table(self) -> str:
        scores = self.summarize_scores()
        protocol = self.protocol
        seed_count = len(self.by_seed)
        lines = [f"{len(self.names)} images of {protocol['dataset']}/{protocol['split']}"]
        if video_count := protocol.get("videos"):
            lines[0] += f", in {video_count} video{'s' * (video_count > 1)}"
        if excluded_count := protocol.get("excluded_images"):
            subject = "their videos" if video_count else "them"
            lines.append(
                f"{excluded_count} more excluded, since the model was trained on {subject}"
            )
        if unannotated_count := scores.get("unannotated_images"):
            lines.append(
                f"{unannotated_count} of them have no annotation, and are left out of the "
                + ("mask scores" if "fg_ari" in scores else "detection scores")
            )
        if protocol.get("held_out", True) is None:
            lines.append(UNVERIFIED)
        shown_keys: set[str] = set()

        def append_section(
            titles: dict[str, str], prefixes: dict[str, str], format_spec: str
        ) -> None:
            columns = []
            for heading, prefix in prefixes.items():
                for name, source in [(heading, scores), ("paper", self.paper)]:
                    keys = [prefix + key if prefix + key in scores else "" for key in titles]
                    shown_keys.update(filter(None, keys))
                    if any(cells := [_format_cell(source, key, format_spec) for key in keys]):
                        columns.append([name, *cells])
            widths = [max(map(len, column)) + 3 for column in columns]
            for row, title in enumerate(["", *titles.values()]):
                if any(cells := [column[row] for column in columns]):
                    line = title.ljust(18) + "".join(map(str.rjust, cells, widths))
                    lines.append(("" if row else "\n") + line.rstrip())

        headings = {} if "generated_fg_ari" in scores else {"attention": "masks"}
        kinds = {
            headings.get(k, k).replace("_", " "): prefix for k, prefix in MASK_PREFIXES.items()
        }
        append_section(TITLES, kinds, ".1f")
        append_section(DETECTION_TITLES, {"boxes": "box_", "masks": "mask_"}, ".1f")
        append_section({"corloc": "CorLoc"}, {"boxes": ""}, ".1f")
        append_section(VIDEO_TITLES, {"whole video": "video_", "per frame": "frame_"}, ".1f")
        if changes := protocol.get("masking"):
            phrases = {
                "slots": "{} slots",
                "merge": "merging",
                "resolution": "{} px",
                "refine": "refinement",
            }
            description = ", ".join(phrases[name].format(value) for name, value in changes.items())
            lines.append(
                f"\nNot the papers' protocol. All but generated masks are made with {description}."
                if "fg_ari" in scores
                else f"\nThe masks are made with {description}."
            )
        probes = {name: f"{name}, {unit}" for name, unit in protocol.get("properties", {}).items()}
        append_section(probes, {"probe": "probe_", "shuffled slots": "shuffled_probe_"}, ".4g")
        append_section(IMAGE_METRIC_TITLES, IMAGE_METRIC_PREFIXES, ".4g")
        constant_keys = shown_keys.intersection(self._find_constant_keys())
        if constant_keys == shown_keys and seed_count > 1:
            lines[0] += (
                f"; identical for all {seed_count} seeds: the scores do not depend on the seed"
            )
        elif seed_count > 1:
            lines[0] += f"; mean ± standard deviation of {seed_count} seeds"
            if constant_keys:
                lines.append(f"\nA score without ± is identical for all {seed_count} seeds.")
        if self.paper.keys() & scores.keys():
            lines.append(f"\npaper: its own scores for {protocol['paper']}, on the whole split")
        return "\n".join(lines)

    def save_files(self, directory: Path, overwrite: bool = False) -> None:
        """Writes the JSON and the CSV, named after a hash of the protocol.

        If files of that name hold other results or were modified, the name gets the first free
        suffix of -2, -3 and so on, so an evaluation is never lost. `overwrite` replaces them.
        """
        protocol = self.protocol
        seeds = list(self.by_seed)
        base_stem = f"{protocol['dataset']}-{protocol['split']}-{hash_json(protocol, seeds)[:8]}"
        record = {
            "format_version": FORMAT_VERSION,
            "ocd": ocd.__version__,
            "protocol": protocol,
            "images": len(self.names),
            "seeds": seeds,
            "scores": self.summarize_scores(),
            "seed_independent": self._find_constant_keys(),
            "by_seed": self._compute_seed_scores(),
            "paper": self.paper,
        }
        csv_text = self._format_csv()
        contents = {
            ".csv": csv_text.encode(errors="backslashreplace"),
            ".json": (json.dumps(record, indent=2) + "\n").encode(),
        }
        # The scores stand for the model or the masks, which the protocol does not fully identify.
        source = hash_json(protocol, record["scores"], csv_text)
        outputs = OutputDirectory(directory, "evaluate", overwrite)
        for number in count(1):
            stem = base_stem if number == 1 else f"{base_stem}-{number}"
            try:
                outputs.reserve_names({stem + suffix: source for suffix in contents})
                for suffix, content in contents.items():
                    outputs.write_file(stem + suffix, content)
            except OutputConflictError:
                continue
            log.info("Saved %s, and each image's scores as .csv", directory / f"{stem}.json")
            return

    def _find_constant_keys(self) -> list[str]:
        """Returns the metrics that have one value for all of several seeds."""
        first, *others = self._compute_seed_scores().values()
        return [key for key in first if others and all(run[key] == first[key] for run in others)]

    def _compute_seed_scores(self) -> dict[int, Scores]:
        return {s: average_over_images(f.per_image) | f.overall for s, f in self.by_seed.items()}

    def _format_csv(self) -> str:
        keys = list(next(iter(self.by_seed.values())).per_image[0])
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["image", "seed", *keys])
        for seed, metrics in self.by_seed.items():
            for name, row in zip(self.names, metrics.per_image, strict=True):
                # A spreadsheet would take such a name for a formula. It is still the same path.
                escaped_name = f"./{name}" if name[0] in "=+-@\t\r" else name
                writer.writerow(
                    [escaped_name, seed, *("" if np.isnan(row[k]) else row[k] for k in keys)]
                )
        return text.getvalue()


def _format_cell(scores: Scores, key: str, format_spec: str) -> str:
    if key not in scores:
        return ""
    scale = 1000 if key.endswith("kid") else 1
    cell = f"{scale * scores[key]:{format_spec}}"
    if not (std := scores.get(f"{key}_std")):
        return cell
    std_text = f"{scale * std:{format_spec.replace('4', '2')}}"
    return f"{cell} ± {'<0.1' if std_text == '0.0' else std_text}"
