"""An export's model card."""

from pathlib import Path

import jinja2
from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.config.components import find_import_paths
from ocd.method.components import get_decoder_traits, is_backbone_frozen, list_unported_components
from ocd.weights.model_files import AUTHORS_CONFIG

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ocd.export", "."),
    autoescape=True,  # the hub shows it as a page
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render_model_card(config: ConfigDict, loader: ModelLoader, directory: Path) -> str:
    return TEMPLATES.get_template("card.md.jinja").render(
        config=config,
        step=loader.step,
        started_from=loader.config.init_from and (config.init_from or "another model"),
        converted=loader.data is None,
        frozen_backbone=is_backbone_frozen(config),
        unported=list_unported_components(config),
        import_paths=list(find_import_paths(config).values()),
        coda=get_decoder_traits(config).is_pretrained,
        for_authors=(directory / AUTHORS_CONFIG).exists(),
    )
