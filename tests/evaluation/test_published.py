"""Each published metric, against its own cell in the papers' tab-separated tables."""

import pytest

from ocd.config.loading import load_preset
from ocd.evaluation.published import TABLES

CODA_COLUMNS = ("fg_ari", "mbo_instance", "mbo_class", "miou_instance", "miou_class")
CODIT_COLUMNS = ("ari", "fg_ari", "ami", "fg_ami", "codit_miou", "mbo_instance")
CODIT_DATASETS = ("clevrtex", "octscenes", "movi_c", "movi_e", "ffhq")
# Table 5's check marks lose their columns in the text, so its rows are identified by order.
VOC_VARIANTS = ("baseline", "ca", "reg", "co", "reg_co", "ca_co", "reg_ca", "no_stop_gradient", "")
COCO_VARIANTS = ("baseline", "reg", "ca", "reg_ca", "co", "ca_co", "")


def read_table(text, header):
    """Returns the cells of each line after the first line that contains `header`."""
    return [line.split("\t") for line in text[text.index(header) :].splitlines()[1:]]


def iterate_coda_cells(text):
    """Yields (preset, metric key, cell)."""
    for dataset, header, variants in [
        ("voc", "Reg\tCA\tCO\tFG-ARI", VOC_VARIANTS),
        ("coco", "\nBaseline\t", COCO_VARIANTS),
    ]:
        for variant, row in zip(variants, read_table(text, header), strict=False):
            for key, cell in zip(CODA_COLUMNS, row[-5:], strict=True):
                yield f"coda_{dataset}:{variant}".rstrip(":"), key, cell
    for header, keys in [
        ("Ours\nmBO", ("mbo_instance", "miou_instance", "fg_ari")),
        ("Ours\nPosition", ("probe_position", "probe_box", "probe_category")),
    ]:
        for key, row in zip(keys, read_table(text, header), strict=False):
            yield "coda_movi_c", key, row[4]
            yield "coda_movi_e", key, row[10]
    for header, preset, prefix, column in [
        ("Ours\tLSD\tSlotDiffusion", "coda_coco", "", 4),
        ("Ours\tLSD\tSlotDiffusion", "coda_coco", "composed_", 8),
        ("\tReg + CA\tReg + CA + CO", "coda_coco:reg_ca", "", 1),
        ("\tReg + CA\tReg + CA + CO", "coda_coco:reg_ca", "composed_", 3),
        ("Metric\tStable-LSD", "coda_voc", "single_slot_", 4),
    ]:
        kid_row, fid_row = read_table(text, header)[:2]
        yield preset, f"{prefix}kid", f"{kid_row[column]}e-3"
        yield preset, f"{prefix}fid", fid_row[column]


def iterate_codit_cells(text):
    """Yields (preset, metric key, cell). A dataset or a metric has three rows in most tables."""
    masks = read_table(text, "Dataset\tModel\tARI-A")
    decoders = read_table(text, "\n\tUNet Decoder")
    encoders = [line.split("\t") for line in text.splitlines() if "\tCODiT+BO-QSA\t" in line]
    for variant, prefix, rows in [
        ("", "generated_", masks[2:12:3]),
        (":unet", "generated_", decoders[0:12:3]),
        (":dit_ca", "", decoders[1:12:3]),
        (":bo_qsa", "generated_", encoders),
    ]:
        for dataset, row in zip(CODIT_DATASETS, rows, strict=False):
            for key, cell in zip(CODIT_COLUMNS, row[2:8], strict=True):
                yield f"codit_{dataset}{variant}", prefix + key, cell
    reconstruction = read_table(text, "\t\tModel\tCLEVRTEX")
    generation = read_table(text, "MOVi-E\tFFHQ\n")
    for key, cells in [
        ("mse", reconstruction[2][3:7]),
        ("lpips", reconstruction[5][3:7]),
        ("sampled_is_groups_of_10", generation[2][2:7]),
        ("sampled_fid", generation[5][2:7]),
    ]:
        for dataset, cell in zip(CODIT_DATASETS, cells, strict=False):
            yield f"codit_{dataset}", key, cell
    properties = read_table(text, "Properties\tCODiT")
    for key, row in zip(("probe_material", "probe_shape"), properties, strict=False):
        yield "codit_clevrtex", key, f"{row[3]}e2"
    for variant, label in [("", "\nCODiT\t"), (":dino", "\nCODiT+DINO ViT\t")]:
        row = read_table(text[text.index("Table 9: ") :], label)[0]
        for dataset, column in [("voc", 1), ("coco", 3)]:
            yield f"codit_{dataset}{variant}", "generated_mbo_instance", row[column]
            yield f"codit_{dataset}{variant}", "generated_mbo_class", row[column + 1]


def test_published_metrics_equal_their_table_cells(shared):
    cells = [
        *iterate_coda_cells((shared / "papers/coda.txt").read_text()),
        *iterate_codit_cells((shared / "papers/codit.txt").read_text()),
    ]
    expected = {(preset, key): float(cell) for preset, key, cell in cells}
    actual = {
        (preset, key): value
        for keys, values_by_preset in TABLES
        for preset, values in values_by_preset.items()
        for key, value in zip(keys, values, strict=False)
    }
    assert actual == pytest.approx(expected)


def test_published_tables_are_keyed_by_preset():
    for _, values_by_preset in TABLES:
        for preset in values_by_preset:
            assert load_preset(preset)[1].paper == preset
