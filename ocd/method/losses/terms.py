"""Collects the terms of a config's objective."""

from ml_collections import ConfigDict

from ocd.config.components import import_component
from ocd.config.loss_terms import parse_loss_terms
from ocd.config.validation import require_condition
from ocd.method.losses.contrastive import compute_contrastive_loss
from ocd.method.losses.decoding import compute_decoding_loss, compute_unconditional_loss
from ocd.method.losses.distillation import compute_distillation_loss
from ocd.method.losses.objective import LossTerm

BUILT_IN_KEYS = ("denoising", "reconstruction", "contrastive", "distillation", "unconditional")


def build_loss_terms(config: ConfigDict, is_denoiser: bool) -> dict[str, LossTerm]:
    """Returns the built-in terms that `config` enables, followed by those of `config.losses`."""
    terms = {"denoising" if is_denoiser else "reconstruction": LossTerm(compute_decoding_loss)}
    if config.contrastive.weight:
        terms["contrastive"] = LossTerm(compute_contrastive_loss, config.contrastive.weight)
    if cluster_count := config.distillation_clusters:
        kwargs = {
            "cluster_count": cluster_count,
            "margin": config.distillation_margin,
            "walk_steps": config.distillation_walk_steps,
        }
        terms["distillation"] = LossTerm(compute_distillation_loss, kwargs=kwargs)
    if config.denoiser.unconditional:
        terms["unconditional"] = LossTerm(compute_unconditional_loss)
    for key, term in parse_loss_terms(config.losses).items():
        require_condition(
            key not in BUILT_IN_KEYS, f"losses.{key} is a built-in term's key. Choose another."
        )
        function = import_component(f"losses.{key}.name", term.name)
        terms[key] = LossTerm(function, term.weight, term.kwargs)
    return terms
