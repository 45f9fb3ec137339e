"""Loads a MODEL's weights lazily, the encoder's separately from the rest."""

import math
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ocd.checkpoints.export_reader import ExportReader
from ocd.checkpoints.files import compute_checksum
from ocd.checkpoints.manager import Checkpoint, CheckpointManager
from ocd.checkpoints.metadata import WEIGHT_ITEMS
from ocd.checkpoints.run_directory import (
    merge_with_defaults,
    parse_stored_config,
    read_config_values,
)
from ocd.checkpoints.tensor_layout import PROMPT_TENSOR
from ocd.checkpoints.trust import check_trust_code, require_trusted_paths
from ocd.config.schema.constants import PRECISIONS
from ocd.config.validation import PROMPT_REGISTERS, check_integer, require_condition
from ocd.data.training_images import TrainingImages
from ocd.errors import UserError
from ocd.method.components import get_decoder_traits
from ocd.method.encoder import Encoder
from ocd.method.method import Method, Params
from ocd.method.pretrained import (
    EncoderComponents,
    PartFinder,
    load_components,
    load_encoder_components,
)
from ocd.runtime.sharding import get_replicated_sharding, make_mesh
from ocd.runtime.trace_cache import compute_shapes
from ocd.storage import hash_json
from ocd.weights.base_files import SCHEDULER
from ocd.weights.model_files import (
    AUTHORS_CONFIG,
    CONFIG,
    ENCODER,
    OTHER_WEIGHTS,
    UNET,
    ModelFiles,
    read_description,
)
from ocd.weights.scheduler_config import read_schedule

EXPORT_FILES = (CONFIG, AUTHORS_CONFIG, ENCODER, OTHER_WEIGHTS, UNET)


class ModelParams(NamedTuple):
    """The two parameter trees of an encoder or a method, each a dictionary by component."""

    trainable: Params
    frozen: Params


class LoadedMethod(NamedTuple):
    """A method with all of its parameters, including the denoiser's and the VAE's."""

    method: Method
    trainable: Params
    frozen: Params

    @property
    def params(self) -> ModelParams:
        return ModelParams(self.trainable, self.frozen)


class ModelLoader:
    """Loads a model lazily, so that segmentation never reads a denoiser or a VAE.

    `name` is a run directory, an export or a CODA authors' checkpoint. `run_directory` is None
    for the last two. The other arguments are those of `ocd.load`, and `trusted_paths` are import
    paths that the stored config may name without `trust_code`.
    """

    def __init__(
        self,
        name: Any,
        backbone: Any = None,
        base: Any = None,
        precision: str | None = None,
        *,
        step: int | None = None,
        trust_code: bool = False,
        trusted_paths: Collection[str] = (),
    ) -> None:
        if step is not None:
            check_integer("step", step, 0, math.inf)
        check_trust_code(trust_code)
        require_condition(
            precision in (None, *PRECISIONS),
            f"precision is {precision!r}, but must be one of: {', '.join(PRECISIONS)}.",
        )
        self.files = files = ModelFiles(name)
        description = read_description(files)
        self.run_directory = (
            files.directory
            if files.directory and not description and files.find_file(CONFIG)
            else None
        )
        config_name = f"{files.name}/{CONFIG}"
        values = description["config"] if description else {}  # the authors' config names no code
        if self.run_directory:
            values = read_config_values(self.run_directory)
        if not trust_code:
            require_trusted_paths(
                merge_with_defaults(values, config_name), files.name, trusted_paths
            )
        self.source: Checkpoint | ExportReader
        if self.run_directory:
            self.config = parse_stored_config(values, config_name)
            checkpoints = CheckpointManager(self.run_directory)
            self.source = (
                checkpoints.find_latest_valid_checkpoint(WEIGHT_ITEMS)
                if step is None
                else checkpoints.open_checkpoint(int(step), WEIGHT_ITEMS)
            )
        else:
            require_condition(
                bool(description or not files.directory or files.find_file(AUTHORS_CONFIG)),
                f"{files.name} is not a run directory, an export or a CODA checkpoint: it has no "
                f"{CONFIG} or {AUTHORS_CONFIG}. Give a directory such as runs/demo.",
            )
            require_condition(
                step is None,
                f"step is {step}, but {files.name} is not a run directory, and has one set of "
                "weights. Leave out --step, or give the run.",
            )
            self.source = ExportReader(files, description)
            self.config = self.source.config
            self._export_stats = self._stat_export_files()
        self.step = self.source.step
        origin = self.source.origin
        try:
            self.pinned_origins, self.data = origin["frozen"], origin["data"]  # as JSON
            self.training_images = TrainingImages.from_json(self.data)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"The origin of {files.name} is damaged ({error!r}). Restore or export it again."
            ) from error
        self.config.backbone.source = str(backbone or self.config.backbone.source)
        self.original_base = self.config.base
        self.config.base = str(base or self.config.base)
        self.config.precision = precision or self.config.precision
        if self.config.attention == "fused":  # this may be another kind of device
            self.config.attention = "auto"

    def is_unchanged(self) -> bool:
        """Returns whether the model's files are still those that were opened."""
        if isinstance(self.source, Checkpoint):
            return self.source.is_unchanged()
        return self._stat_export_files() == self._export_stats

    def is_latest_checkpoint(self) -> bool:
        """Returns whether the model is a run that has no checkpoint after `step`."""
        run = self.run_directory
        return run is not None and CheckpointManager(run).list_steps()[:1] == [self.step]

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights by content, independently of their path."""
        if isinstance(self.source, Checkpoint):
            return self.source.fingerprint
        # A model on the hub is not fully downloaded for this.
        paths = self._find_export_files() or [self.files.get_file(ENCODER)]
        fingerprint = hash_json([compute_checksum(path) for path in paths])
        self._require_unchanged()
        return fingerprint

    @property
    def encoder(self) -> Encoder:
        return self._encoder_components.encoder

    @cached_property
    def encoder_params(self) -> ModelParams:
        """The encoder's trainable and frozen trees."""
        cache_key = "init", self.config.to_dict(), self.encoder
        shapes = compute_shapes(lambda: self.encoder.init(jax.random.key(0)), cache_key)
        return self._restore_params(shapes, self._encoder_components.backbone.pretrained)

    @cached_property
    def loaded_method(self) -> LoadedMethod:
        """The method, and its trainable and frozen trees."""
        source = self.source
        prompt = None
        if isinstance(source, ExportReader) and self.config.registers.kind in PROMPT_REGISTERS:
            prompt = source.buffers[PROMPT_TENSOR]
        self.adopt_base_schedule()
        components = load_components(
            self.config, self.pinned_origins, prompt, self._encoder_components.backbone
        )
        shapes = jax.eval_shape(components.method.init, jax.random.key(0), components.finetuned)
        params = self._restore_params(
            shapes, components.pretrained | self.encoder_params.frozen, exact=True
        )
        return LoadedMethod(components.method, params.trainable, params.frozen)

    def adopt_base_schedule(self) -> None:
        """Copies the base's noise schedule into `config`, unless the model has pinned its UNet.

        The CODA authors' config has no schedule. Raises `MissingFilesError` without the base.
        """
        if get_decoder_traits(self.config).is_pretrained and "unet" not in self.pinned_origins:
            directory = PartFinder(self.config, self.pinned_origins).find_unet_directory(SCHEDULER)
            self.config.diffusion.update(read_schedule(directory))

    @cached_property
    def _encoder_components(self) -> EncoderComponents:
        read_params = self.source.read_backbone if isinstance(self.source, ExportReader) else None
        return load_encoder_components(self.config, self.pinned_origins, read_params)

    def _restore_params(
        self, shapes: Params, pretrained: Params, exact: bool = False
    ) -> ModelParams:
        abstract_tree = {"trainable": shapes, **self.encoder.get_fitted_shapes()}
        try:
            arrays = self.source.read_arrays(abstract_tree, exact)
        finally:
            self._require_unchanged()
        trainable = arrays.pop("trainable")
        return jax.device_put(
            ModelParams(trainable, pretrained | arrays), get_replicated_sharding(make_mesh(1))
        )

    def _require_unchanged(self) -> None:
        """Checks an export. A `Checkpoint` checks itself, and a hub model is pinned to a commit."""
        require_condition(
            isinstance(self.source, Checkpoint) or self.is_unchanged(),
            f"{self.files.name} has been deleted or replaced since it was loaded. Load it again.",
        )

    def _find_export_files(self) -> list[Path]:
        paths = map(self.files.find_file, EXPORT_FILES if self.files.directory else ())
        return [path for path in paths if path]

    def _stat_export_files(self) -> list[tuple[int, float]]:
        stats = (path.stat() for path in self._find_export_files())
        return [(stat.st_size, stat.st_mtime) for stat in stats]
