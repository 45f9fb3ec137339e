"""A run's checkpoints, on a disk or in a bucket. docs/training.md describes the format."""

import logging
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocd import storage
from ocd.checkpoints import files
from ocd.checkpoints.metadata import INCOMPLETE_SUFFIX, WEIGHT_ITEMS, list_checkpoint_steps
from ocd.errors import UserError, summarize_error
from ocd.runtime import distributed
from ocd.storage import hash_json
from ocd.weights.names import check_shapes

MAX_TO_KEEP = 3
KEEP_MARKER = "keep"  # a checkpoint with this file is never deleted
TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"  # of an incomplete local directory
ALL_ITEMS = (*WEIGHT_ITEMS, "optimizer")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    step: int
    directory: Path  # on the local disk
    origin: dict[str, Any]  # the frozen parts' sources, and the training data's identity
    fingerprint: str  # of the files of WEIGHT_ITEMS, when the checkpoint was opened
    download: Any = None  # the TemporaryDirectory of a bucket checkpoint, kept alive here

    def is_unchanged(self) -> bool:
        """Returns whether the directory still holds the weights that were opened."""
        try:
            return _compute_fingerprint(self.directory) == self.fingerprint
        except FileNotFoundError:
            return False

    def read_arrays(self, abstract_tree: dict[str, Any], exact: bool = False) -> dict[str, Any]:
        """Returns the items in `abstract_tree`. With `exact`, other stored arrays are an error."""
        self._require_unchanged()
        if exact:
            items = storage.list_directory(self.directory) & {"trainable", "projection"}
            shapes = {item: files.read_shapes(self.directory, item) for item in items}
            check_shapes(shapes, abstract_tree, str(self.directory))
        try:
            restored = {
                item: files.read_item(self.directory, item, abstract_tree[item])
                for item in abstract_tree
            }
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception too
            raise UserError(
                f"{self.directory} does not fit the config: {summarize_error(error)}"
            ) from error
        finally:
            self._require_unchanged()
        check_shapes(restored, abstract_tree, str(self.directory))
        return restored

    def _require_unchanged(self) -> None:
        if not self.is_unchanged():
            raise UserError(
                f"{self.directory} has gone or been replaced since it was loaded, as happens when "
                "a run continues training or is retrained. Load the run again."
            )


def _compute_fingerprint(directory: Path) -> str:
    return hash_json(files.read_checksums(directory, WEIGHT_ITEMS))


class CheckpointManager:
    def __init__(self, run: Path) -> None:
        self.root = run / "checkpoints"

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, latest first."""
        return list_checkpoint_steps(self.root.parent)

    def find_latest_valid_checkpoint(self, items: tuple[str, ...]) -> Checkpoint:
        """Returns the latest checkpoint whose `items` every host can read. Modifies no file."""
        problems: list[str] = []
        for step in self._require_steps():
            checkpoint = self._open_on_all_hosts(step, items)
            if isinstance(checkpoint, Checkpoint):
                for problem in problems:
                    log.warning("Warning: %s. Using the checkpoint of step %d.", problem, step)
                return checkpoint
            problems.append(checkpoint)
        heading = "No checkpoint can be read. Restore one from a copy; nothing has been changed."
        raise UserError("\n  ".join([heading, *problems]))

    def open_checkpoint(self, step: int, items: tuple[str, ...]) -> Checkpoint:
        """Returns the checkpoint of `step`. Raises `UserError` if it is missing or damaged."""
        steps = self._require_steps()
        if step not in steps:
            raise UserError(
                f"step is {step}, but {self.root} has no checkpoint of it. Choose one of: "
                f"{', '.join(map(str, reversed(steps)))}."
            )
        checkpoint = self._open_on_all_hosts(step, items)
        if isinstance(checkpoint, str):
            raise UserError(f"{checkpoint}. Restore it from a copy, or choose another step.")
        return checkpoint

    def remove_incomplete_checkpoints(self, step: int) -> None:
        """Renames the corrupt checkpoints after `step`, and deletes incomplete ones.

        Call it before resuming from `step`.
        """
        later_steps = [other_step for other_step in self.list_steps() if other_step > step]
        for later_step in later_steps:
            path = self.root / str(later_step)
            backup_path = path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}")
            log.warning("Moving %s to %s", path, backup_path)
            if storage.is_bucket(path):
                path.fs.mv(str(path), str(backup_path), recursive=True)  # type: ignore[attr-defined]
            else:
                path.rename(backup_path)
        for name in storage.list_directory(self.root):
            if name.endswith(INCOMPLETE_SUFFIX):
                self._delete_checkpoint(name.removesuffix(INCOMPLETE_SUFFIX))
            elif TEMPORARY_SUFFIX in name:
                storage.remove_directory(self.root / name)

    def write_checkpoint(
        self, step: int, arrays: dict[str, Any], origin: dict[str, Any], keep: bool
    ) -> None:
        """Writes the checkpoint of `step`, and deletes older ones only after it is complete."""
        final_directory = self.root / str(step)
        remote = storage.is_bucket(self.root)
        staging_directory = (
            Path(tempfile.mkdtemp()) if remote else self.root / f"{step}{TEMPORARY_SUFFIX}"
        )
        try:
            staging_directory.mkdir(parents=True, exist_ok=True)
            files.write_checkpoint(staging_directory, arrays, origin)
            if keep:
                (staging_directory / KEEP_MARKER).touch()
            if remote:
                (marker := self.root / f"{step}{INCOMPLETE_SUFFIX}").write_bytes(b"")
                storage.copy_directory(staging_directory, final_directory)
                marker.unlink()
            else:
                staging_directory.rename(final_directory)
                storage.sync_to_disk(self.root)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        for old_step in self.list_steps()[MAX_TO_KEEP:]:
            if KEEP_MARKER not in storage.list_directory(self.root / str(old_step)):
                self._delete_checkpoint(str(old_step))

    def _delete_checkpoint(self, name: str) -> None:
        if storage.is_bucket(self.root):
            (marker := self.root / f"{name}{INCOMPLETE_SUFFIX}").write_bytes(b"")
            storage.remove_directory(self.root / name)
            marker.unlink()
        else:
            storage.remove_directory(
                (self.root / name).rename(self.root / f"{name}{TEMPORARY_SUFFIX}")
            )
            (self.root / f"{name}{INCOMPLETE_SUFFIX}").unlink(missing_ok=True)

    def _require_steps(self) -> list[int]:
        """Returns `list_steps`, which must not be empty or differ between hosts."""
        steps = self.list_steps()
        if not distributed.is_equal_across_processes(steps):
            raise UserError(
                f"The hosts see different checkpoints in {self.root}. Use a shared directory."
            )
        if not steps:
            raise UserError(f"{self.root} has no checkpoint. Train the run, or copy all of it.")
        return steps

    def _open_on_all_hosts(self, step: int, items: tuple[str, ...]) -> Checkpoint | str:
        """Returns the checkpoint of `step`, or a message if any host finds it damaged."""
        checkpoint = self._open_verified_checkpoint(step, items)
        if distributed.all_reduce_and(isinstance(checkpoint, Checkpoint)):
            return checkpoint
        cause = checkpoint if isinstance(checkpoint, str) else "another host cannot read it"
        return f"{self.root / str(step)} is damaged ({cause})"

    def _open_verified_checkpoint(self, step: int, items: tuple[str, ...]) -> Checkpoint | str:
        """Returns the verified checkpoint of `step`, or a description of its damage.

        A failed download, a denied permission or an I/O error is not damage, and is raised.
        """
        directory = self.root / str(step)
        download = None
        if storage.is_bucket(directory):
            download = tempfile.TemporaryDirectory()
            storage.copy_directory(directory, Path(download.name), (*items, files.CHECKSUMS))
            directory = Path(download.name)
        try:
            files.verify_checkpoint(directory, items)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            return summarize_error(error)
        except OSError as error:
            raise UserError(
                f"Cannot read the checkpoint {directory}: {error}. Nothing has been changed. "
                "Restore access to it or, to use the previous checkpoint, move it out of the run."
            ) from error
        except Exception as error:
            return summarize_error(error)
        origin = files.read_origin(directory)
        return Checkpoint(step, directory, origin, _compute_fingerprint(directory), download)
