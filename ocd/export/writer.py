"""Writes a model as safetensors and JSON, and a CODA model in its authors' layout too."""

import copy
import json
import logging
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml
from ml_collections import ConfigDict
from safetensors.numpy import save_file

from ocd.checkpoints.authors_config import convert_to_authors_config
from ocd.checkpoints.export_reader import ExportReader
from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.tensor_layout import (
    GRID_TENSOR,
    PROMPT_TENSOR,
    get_name_table,
    make_grid_buffer,
)
from ocd.config.components import is_import_path
from ocd.config.defaults import flatten_config
from ocd.config.schema.constants import MAX_SLOTS
from ocd.config.validation import PROMPT_REGISTERS, require_condition
from ocd.export.base_model import choose_base_name, pin_base, resolve_schedule
from ocd.export.card import render_model_card
from ocd.export.description import describe_networks, describe_preprocessing
from ocd.export.draft import (
    ENCODER_CONFIG,
    MERGED_UNET,
    MERGED_UNET_CONFIG,
    MODEL_CARD,
    check_export_directory,
    stage_export,
)
from ocd.inference import concepts
from ocd.method.components import (
    get_decoder_traits,
    list_unported_components,
    loads_own_weights,
    reads_backbone_source,
)
from ocd.method.factory import count_learned_tokens, get_alphas_cumprod
from ocd.method.method import Params
from ocd.method.pretrained import PartFinder, Sources
from ocd.outputs.hashing import hash_arrays
from ocd.outputs.redaction import redact_paths
from ocd.storage import hash_json
from ocd.weights import base_files, empty_prompt, hub, stable_diffusion, vit_names
from ocd.weights import model_files as names
from ocd.weights.files import read_json, read_tensors
from ocd.weights.names import convert_to_torch

log = logging.getLogger(__name__)


def write_export(
    loader: ModelLoader, output_directory: Path, merged_unet: bool, overwrite: bool = False
) -> None:
    """Writes the model to `output_directory`. No file appears there until all are written."""
    config = loader.config
    is_coda = get_decoder_traits(config).is_pretrained
    require_condition(
        is_coda or not merged_unet, "Only a model on Stable Diffusion has a UNet to merge."
    )
    check_export_directory(output_directory)

    resolve_schedule(loader)
    finder = PartFinder(config, loader.pinned_origins)
    unet_config = _find_unet_config(loader, finder) if is_coda else None
    tensors = _collect_tensors(loader, finder, unet_config)
    public_config = _remove_paths(config)
    fingerprint = hash_json(hash_arrays(tensors), loader.step, public_config.to_dict())
    public_config.base = choose_base_name(loader)
    public_config.backbone.source = redact_paths(config.backbone.source)
    input_directories = [loader.files.name, config.base, config.backbone.source]

    with stage_export(output_directory, fingerprint, overwrite, input_directories) as directory:
        for filename, content in tensors.items():
            _save_tensors(directory / filename, content)
        if merged_unet:
            _write_merged_unet(finder, tensors.get(names.UNET, {}), directory)
        if library := concepts.read_concepts(loader):
            library.write_file(directory)
        if unet_config:
            _copy_redacted(unet_config, directory / names.UNET_CONFIG)
            _write_authors_config(loader, public_config.base, directory)
        sources = _export_backbone(finder, public_config, directory)
        sources |= pin_base(loader, finder, public_config.base)
        _write_metadata(loader, public_config, sources, directory)
    if unported := list_unported_components(config):
        log.warning(
            "The weights are exported, but these have no PyTorch port: %s.", ", ".join(unported)
        )


def _remove_paths(config: ConfigDict) -> ConfigDict:
    """Returns a copy of `config` that does not depend on where the model's inputs are."""
    public_config = copy.deepcopy(config)
    public_config.update(base="", backbone={"source": ""}, data={"dir": "", "masks": ""})
    if is_import_path(config.data.name):  # so that loading needs no trust for the data's sake
        public_config.data.update(name="auto", kwargs={})
    public_config.init_from = (
        config.init_from if config.init_from.startswith(names.HUB_PREFIX) else ""
    )
    for key, value in flatten_config(public_config):
        if isinstance(value, dict) and (redacted := redact_paths(value)) != value:
            log.warning("Warning: an export has no absolute paths, so its %s is %s.", key, redacted)
    public_config.update(redact_paths(public_config.to_dict()))
    return public_config


def _write_merged_unet(
    finder: PartFinder, finetuned: dict[str, np.ndarray], directory: Path
) -> None:
    _, path = finder("unet", base_files.UNET_FILES)
    pretrained = {name: x.astype(np.float32) for name, x in read_tensors(path).items()}
    _save_tensors(directory / MERGED_UNET, pretrained | finetuned)
    _copy_redacted(path.with_name("config.json"), directory / MERGED_UNET_CONFIG)


def _export_backbone(finder: PartFinder, public_config: ConfigDict, directory: Path) -> Sources:
    """Returns a frozen backbone's origin. A local one is copied, and named in `public_config`."""
    backbone = finder.config.backbone
    if not reads_backbone_source(finder.config):
        return {}
    source_directory, _ = finder("backbone", vit_names.FILES)
    origin = finder.sources["backbone"]
    if Path(backbone.source).expanduser().is_dir():
        public_config.backbone.source = names.BACKBONE
        origin = origin | _copy_backbone(source_directory, directory)
    return {"backbone": origin}


def _write_metadata(
    loader: ModelLoader, public_config: ConfigDict, sources: Sources, directory: Path
) -> None:
    """Writes the model card and config.json."""
    card = render_model_card(public_config, loader, directory)
    (directory / MODEL_CARD).write_text(card, encoding="utf-8")
    description = {
        "export_version": names.EXPORT_VERSION,
        "step": loader.step,
        "preprocessing": describe_preprocessing(loader),
        "networks": describe_networks(loader),
        # The pinned parts keep their order, so that exporting again gives identical bytes.
        "origin": redact_paths({"frozen": loader.pinned_origins | sources, "data": loader.data}),
        "config": public_config.to_dict(),
    }
    (directory / names.CONFIG).write_text(json.dumps(description, indent=2) + "\n")


def _copy_backbone(source_directory: Path, draft_directory: Path) -> dict[str, str]:
    """Returns the `source` and `sha256` of the copy, whose config may have lost a path."""
    directory = draft_directory / names.BACKBONE
    for file in vit_names.FILES:
        _copy_redacted(source_directory / file.name, directory / file.name)
    _, origin = hub.locate_files(str(directory), vit_names.FILES, "--backbone")
    return {"source": names.BACKBONE, "sha256": origin.sha256}


def _collect_tensors(
    loader: ModelLoader, finder: PartFinder, unet_config: Path | None
) -> dict[str, dict[str, np.ndarray]]:
    """Returns the tensors of each file, by file name."""
    config, encoder = loader.config, loader.encoder
    groups = (
        _read_coda_params(loader, unet_config) if unet_config else loader.loaded_method.trainable
    )
    groups = groups | {
        item: loader.encoder_params.frozen[item] for item in encoder.get_fitted_shapes()
    }
    if loads_own_weights(config):
        groups["backbone"] = loader.encoder_params.frozen["backbone"]
    files: dict[str, dict[str, np.ndarray]] = defaultdict(dict, {names.ENCODER: {}})
    for group, params in groups.items():
        file, table = get_name_table(group, params, config)
        files[file] |= convert_to_torch(table, {group: params})

    if isinstance(loader.source, ExportReader):
        files[names.ENCODER] |= loader.source.buffers
    elif unet_config or config.registers.kind in PROMPT_REGISTERS:
        prompt = empty_prompt.read_embedding(*finder("prompt", empty_prompt.FILES))
        files[names.ENCODER] |= {
            PROMPT_TENSOR: np.asarray(prompt),
            GRID_TENSOR: make_grid_buffer(encoder.feature_shape[0]),
        }
    # The noise of fewer slots is a prefix of this.
    noise = np.asarray(encoder.sample_shared_noise(0, MAX_SLOTS))
    files[names.OTHER_WEIGHTS] |= {
        "start_noise": noise[:, : config.slots.count],
        "extra_noise": noise[:, config.slots.count :],
        "alpha_bars": get_alphas_cumprod(config).astype(np.float32),
    }
    return files


def _read_coda_params(loader: ModelLoader, unet_config: Path) -> Params:
    """Returns the trainable parameters. Reads the UNet's config, but not its base weights."""
    config, shapes = loader.config, jax.eval_shape(loader.encoder.init, jax.random.key(0))
    if count := count_learned_tokens(config):
        shapes["registers"] = jax.ShapeDtypeStruct((1, count, config.slots.out_size), np.float32)
    if config.denoiser.finetune:
        unet = stable_diffusion.read_unet(unet_config.parents[1], np.float32)
        shapes["denoiser"], _ = stable_diffusion.split_finetuned(
            stable_diffusion.get_unet_shapes(unet)
        )
    return loader.source.read_arrays({"trainable": shapes})["trainable"]


def _find_unet_config(loader: ModelLoader, finder: PartFinder) -> Path:
    stored_path = loader.files.find_file(names.UNET_CONFIG)
    return stored_path or finder.find_unet_directory(names.UNET_CONFIG) / names.UNET_CONFIG


def _write_authors_config(loader: ModelLoader, base: str, directory: Path) -> None:
    if authors_config := convert_to_authors_config(loader.config, loader.encoder.backbone):
        authors_config["model_id"] = authors_config["encoder"]["model_id"] = base
        (directory / names.AUTHORS_CONFIG).write_text(
            yaml.safe_dump(authors_config), encoding="utf-8"
        )
        encoder = dict(authors_config["encoder"])
        encoder["_class_name"] = encoder.pop("_target_").rpartition(".")[2]
        (directory / ENCODER_CONFIG).write_text(json.dumps(encoder, indent=2) + "\n")


def _save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave it readable by its owner alone
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def _copy_redacted(source: Path, target: Path) -> None:
    """Copies a file. diffusers and transformers record a path in a config, which is redacted."""
    target.parent.mkdir(exist_ok=True)
    content = read_json(source) if source.suffix == ".json" else None
    if (redacted := redact_paths(content)) == content:
        shutil.copyfile(source, target)
    else:
        target.write_text(json.dumps(redacted, indent=2) + "\n")
