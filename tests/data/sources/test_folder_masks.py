import shutil

import numpy as np
import pytest
from layouts import MASK, list_record_names, make_builder, save_image
from PIL import Image
from support import make_image

from ocd import UserError
from ocd.data.images import OUTPUT_MARKER, read_mask
from ocd.visualization.overlays import render_palette_image


@pytest.fixture
def root(tmp_path):
    for name in ("a", "b", "sub/c"):
        save_image(make_image(0, 8, 8), tmp_path / f"data/images/{name}.jpg")
        save_image(Image.fromarray(MASK), tmp_path / f"data/masks/{name}.png")
    return tmp_path / "data"


def test_mask_formats_decode_to_equal_labels(records, root):
    (root / "masks/a.png").unlink()
    render_palette_image(MASK).save(root / "masks/a.PNG")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(MASK * np.uint16(20_000))).save(root / "masks/b.png", exif=exif)
    read = records(root, "all")
    assert list_record_names(read) == ["a.jpg", "b.jpg", "sub/c.jpg"]
    for record in read:
        np.testing.assert_array_equal(read_mask(record["instances"]), MASK)


def test_an_object_that_fills_its_image_is_not_background(records, root):
    Image.new("L", (8, 8), 255).save(root / "masks/a.png")
    assert np.all(read_mask(records(root, "all")[0]["instances"]) == 1)


def test_nested_mask_directory_is_excluded_from_images(records, root):
    expected = records(root, "all")
    masks = (root / "masks").rename(root / "images/truth")
    assert records(root / "images", "all", masks=str(masks)) == expected


def test_masks_change_only_the_build_fingerprint(root):
    masks = (root / "masks").rename(root.parent / "aside")
    plain = make_builder(root, "train").compute_fingerprints()
    masks.rename(root / "masks")
    before = make_builder(root, "train").compute_fingerprints()
    for path in root.glob("masks/*.png"):
        Image.new("L", (8, 8)).save(path)
    after = make_builder(root, "train").compute_fingerprints()
    assert plain[0] == before[0] == after[0] and len({plain[1], before[1], after[1]}) == 3


def test_mask_directories_are_found_at_any_depth(records, root):
    shutil.copytree(root, root.parent / "both/one")
    shutil.copytree(root, root.parent / "both/two")
    read = records(root.parent / "both", "all")
    assert (
        len(read) == 6
        and list_record_names(read)[3] == "two/images/a.jpg"
        and "instances" in read[3]
    )


def test_output_masks_are_not_read_as_ground_truth(root):
    (root / "masks" / OUTPUT_MARKER).touch()
    assert not make_builder(root, "all").has_masks


@pytest.mark.parametrize(
    "file, content, message",
    [
        ("masks/sub/c.png", None, "1 of the 3 images have no mask, such as .*sub/c.png"),
        ("images/a.jpg", None, "have no image, such as .*masks/a.png"),
        ("more.png", Image.new("L", (8, 8)), "more.png, lie outside"),
        ("images/a.png", Image.new("L", (8, 8)), "a.png could be the mask of several"),
        ("masks/a.png", Image.new("L", (8, 9)), "a.png is 8 x 9"),
        ("masks/a.png", Image.new("RGB", (8, 8)), "a.png is a colour image"),
    ],
)
def test_builder_error_names_missing_or_invalid_file(records, root, file, content, message):
    content.save(root / file) if content else (root / file).unlink()
    with pytest.raises(UserError, match=message):
        records(root, "all")


@pytest.mark.parametrize(
    "images, masks",
    [("Images", "Masks"), ("IMG", "mask"), ("JPEGImages", "Labels"), ("photos", "ground_truth")],
)
def test_mask_directory_is_recognized_by_its_usual_names(records, root, images, masks):
    expected = records(root, "all")
    (root / "images").rename(root / images)
    (root / "masks").rename(root / masks)
    assert records(root, "all") == expected


def test_several_mask_directories_are_refused(root):
    shutil.copytree(root / "masks", root / "labels")
    with pytest.raises(UserError, match="several mask directories: labels, masks"):
        make_builder(root, "all")
