"""The CODA paper's training recipe and ablations, which the CODA presets share."""

from ml_collections import ConfigDict

from ocd.config.defaults import default_config
from ocd.errors import UserError

# The rows of Tables 5 and 9, by what each keeps of registers (reg), the finetuned cross-attention
# (ca) and the contrastive term (co).
ABLATIONS = ("baseline", "ca", "reg", "co", "reg_co", "ca_co", "reg_ca")


def make_paper_config(
    dataset: str, slots: int, steps: int, contrastive_weight: float
) -> ConfigDict:
    config = default_config()
    config.update(paper=f"coda_{dataset}", steps=steps, batch_size=128, microbatches=0, remat=None)
    config.update(log_every=100, checkpoint_every=2_000, eval_every=10_000, eval_images=1_500)

    config.data.update(name=dataset, size=512, score_size=512, crops=1, flip=True)
    config.backbone.update(source="facebook/dinov2-base", size=448)
    config.slots.update(count=slots, size=768, hidden=768, out_size=0, iterations=3)

    config.update(latent="vae", conditioning_dropout=0.1)
    config.denoiser.name = "stable_diffusion"
    config.registers.kind = "prompt"
    config.diffusion.schedule = "scaled_linear"
    config.contrastive.update(weight=contrastive_weight, swap=0.5, start=20_000)
    config.sampling.update(sampler="ddim", steps=100, guidance=2.0)

    config.optimizer.warmup_steps = 2_500
    config.optimizer.learning_rate.update(slots=2e-5, denoiser=2e-5)
    return config


def apply_variant(config: ConfigDict, variant: str, is_pretrained: bool = True) -> ConfigDict:
    # A denoiser that is not pretrained cannot stay frozen.
    ablations = [name for name in ABLATIONS if is_pretrained or "ca" in name]
    if variant in ablations:
        enabled_parts = variant.split("_")
        config.denoiser.finetune = "ca" in enabled_parts
        if "reg" not in enabled_parts:
            config.registers.update(kind="none", count=0)
        if "co" not in enabled_parts:
            config.contrastive.weight = 0.0
    elif variant == "no_stop_gradient":
        config.contrastive.stop_gradient = False
    elif variant == "fast":
        config.contrastive.one_in = 4
    elif variant:
        choices = ", ".join([*ablations, "no_stop_gradient", "fast"])
        raise UserError(f"There is no variant '{variant}'. Choose one of: {choices}.")
    if config.paper and variant:
        config.paper += f":{variant}"
    return config
