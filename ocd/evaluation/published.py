"""The papers' published metrics for each preset, by metric key. None was measured with ocd."""

from ocd.evaluation.segmentation.protocol import Scores

CODA_KEYS = ("fg_ari", "mbo_instance", "mbo_class", "miou_instance", "miou_class")
CODA_MASKS = {  # Tables 2, 5 and 9
    "coda_voc": (32.23, 55.38, 61.32, 50.77, 56.30),
    "coda_voc:baseline": (12.27, 47.21, 54.20, 48.72, 55.71),
    "coda_voc:ca": (15.44, 47.03, 52.63, 49.75, 55.63),
    "coda_voc:reg": (19.21, 55.76, 64.02, 49.93, 57.14),
    "coda_voc:co": (11.96, 47.16, 54.17, 49.40, 56.56),
    "coda_voc:reg_co": (19.62, 56.27, 65.05, 50.40, 58.02),
    "coda_voc:ca_co": (15.48, 47.95, 53.72, 51.80, 57.98),
    "coda_voc:reg_ca": (31.27, 54.30, 59.44, 50.62, 55.63),
    "coda_voc:no_stop_gradient": (10.54, 30.64, 35.86, 37.74, 43.61),
    "coda_coco": (47.54, 36.61, 41.43, 36.41, 42.64),
    "coda_coco:baseline": (20.99, 29.77, 37.21, 32.16, 41.25),
    "coda_coco:reg": (23.64, 31.14, 39.07, 32.64, 41.91),
    "coda_coco:ca": (36.99, 33.82, 38.08, 35.04, 41.24),
    "coda_coco:reg_ca": (45.95, 35.80, 40.32, 35.76, 41.75),
    "coda_coco:co": (25.24, 30.14, 38.77, 32.83, 42.99),
    "coda_coco:ca_co": (35.84, 34.36, 38.67, 36.28, 42.85),
}
CODIT_KEYS = ("ari", "fg_ari", "ami", "fg_ami", "codit_miou", "mbo_instance")
CODIT_GENERATED_MASKS = {  # Tables 1, 3 and 6
    "codit_clevrtex": (77.48, 90.81, 70.44, 91.54, 62.37, 67.82),
    "codit_octscenes": (74.96, 79.29, 68.40, 82.50, 51.63, 56.60),
    "codit_movi_c": (47.80, 52.91, 49.41, 64.82, 40.79, 47.80),
    "codit_movi_e": (50.09, 47.91, 52.73, 71.48, 35.58, 39.77),
    "codit_clevrtex:unet": (4.21, 15.12, 15.82, 26.03, 8.04, 13.80),
    "codit_octscenes:unet": (25.55, 29.58, 29.81, 41.76, 9.35, 12.56),
    "codit_movi_c:unet": (19.41, 56.92, 34.06, 67.66, 33.96, 36.58),
    "codit_movi_e:unet": (12.30, 54.61, 38.94, 73.89, 30.90, 31.85),
    "codit_clevrtex:bo_qsa": (46.15, 93.17, 48.93, 93.95, 44.86, 51.45),
    "codit_octscenes:bo_qsa": (25.05, 69.05, 47.40, 72.77, 37.89, 40.98),
}
CODIT_ATTENTION_MASKS = {  # Table 3
    "codit_clevrtex:dit_ca": (24.70, 50.06, 42.50, 62.01, 54.03, 54.61),
    "codit_octscenes:dit_ca": (27.87, 69.58, 42.28, 78.25, 36.59, 38.96),
    "codit_movi_c:dit_ca": (40.46, 47.53, 43.57, 58.60, 42.78, 47.65),
    "codit_movi_e:dit_ca": (48.64, 48.43, 52.69, 69.45, 37.84, 42.03),
}
TABLES: list[tuple[tuple[str, ...], dict[str, tuple[float, ...]]]] = [
    (CODA_KEYS, dict(CODA_MASKS)),
    (  # CODA's Tables 1 and 3
        (
            "fg_ari",
            "mbo_instance",
            "miou_instance",
            "probe_position",
            "probe_box",
            "probe_category",
        ),
        {
            "coda_movi_c": (59.19, 46.55, 51.94, 0.01, 2.11, 74.12),
            "coda_movi_e": (59.04, 43.35, 45.21, 0.01, 4.22, 78.06),
        },
    ),
    (  # CODA's Tables 4 and 10
        ("fid", "kid", "composed_fid", "composed_kid"),
        {
            "coda_coco": (10.65, 0.35e-3, 31.03, 30.44e-3),
            "coda_coco:reg_ca": (10.65, 0.39e-3, 29.34, 27.95e-3),
        },
    ),
    (("single_slot_fid", "single_slot_kid"), {"coda_voc": (27.61, 5.09e-3)}),  # CODA's Table 7
    (tuple(f"generated_{key}" for key in CODIT_KEYS), dict(CODIT_GENERATED_MASKS)),
    (CODIT_KEYS, dict(CODIT_ATTENTION_MASKS)),
    (  # CODiT's Tables 5 and 2
        ("sampled_is_groups_of_10", "sampled_fid", "mse", "lpips"),
        {
            "codit_clevrtex": (7.58, 83.39, 1.48e-2, 0.225),
            "codit_octscenes": (3.88, 79.28, 2.75e-2, 0.223),
            "codit_movi_c": (4.05, 138.37, 1.40e-2, 0.304),
            "codit_movi_e": (3.96, 127.64, 1.65e-2, 0.315),
            "codit_ffhq": (3.76, 67.54),
        },
    ),
    (("probe_material", "probe_shape"), {"codit_clevrtex": (68.6, 79.3)}),  # CODiT's Table 8
    (  # CODiT's Table 9
        ("generated_mbo_instance", "generated_mbo_class"),
        {
            "codit_voc": (35.2, 39.0),
            "codit_coco": (22.4, 27.4),
            "codit_voc:dino": (45.8, 51.6),
            "codit_coco:dino": (28.1, 34.1),
        },
    ),
]
FID_SIZE = 256


def get_published_scores(
    preset: str, dataset: str, split: str, probe: str, fid_size: int
) -> Scores:
    """Returns the published metrics that were measured on this data and with this protocol."""
    preset_dataset = preset.partition(":")[0].partition("_")[2]
    # The dataset name of MOVi frame directories is only "movi".
    if split != "val" or not preset_dataset.startswith(dataset):
        return {}
    scores: Scores = {}
    for keys, values_by_preset in TABLES:
        scores |= dict(zip(keys, values_by_preset.get(preset, ()), strict=False))
    other_probe = preset.startswith("coda") and probe != "coda"
    return {
        key: value
        for key, value in scores.items()
        if not (other_probe and key.startswith("probe_"))
        and not (fid_size != FID_SIZE and key.endswith(("fid", "kid")))
    }
