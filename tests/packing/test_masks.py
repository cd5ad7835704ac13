import numpy as np
import pytest
from PIL import Image, ImageFilter

from pnpscale.config.pack import PackConfig
from pnpscale.decode.files import SourceFile
from pnpscale.decode.labels import Label
from pnpscale.decode.masks import resized
from pnpscale.packing.items import Findings
from pnpscale.packing.mask_plan import decide_encoding, summarise
from pnpscale.packing.sources.mask_pairs import pair_masks
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.data.examples import encoded

Y, X = np.mgrid[:48, :48]
DISC = ((Y - 22) ** 2 + (X - 25) ** 2 < 200).astype(np.uint8)


def load(contents, size=48, **settings):
    encoding = decide_encoding(list(map(summarise, contents)), PackConfig(**settings), Findings())
    return [resized(encoding.load([content]), [size, size]) for content in contents]


def palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return encoded(image)


EXACT = {
    "0/1": encoded(DISC),
    "0/255": encoded(DISC * 255),
    "1 bit": encoded(DISC.astype(bool)),
    "red": encoded(DISC[..., None] * np.uint8([128, 0, 0])),
    "transparent": encoded(DISC[..., None] * np.uint8([0, 0, 0, 200])),
    "palette": palette(DISC, [0, 0, 0, 128, 0, 0]),
    "palette without black": palette(DISC, [68, 1, 84, 253, 231, 36]),
    "palette with white first": palette(1 - DISC, [255, 255, 255, 0, 0, 0]),
    "instance ids": encoded((DISC * (1 + Y // 4 * 40 + X // 4)).astype(np.uint16), "TIFF"),
    "instance ids up to 255": encoded((DISC * np.minimum(1 + Y // 6 * 45 + X // 6, 255)).astype(np.uint8)),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_encoding_gives_the_same_mask(name):
    np.testing.assert_array_equal(load([EXACT[name]])[0], DISC)


def test_encodings_may_be_mixed_in_a_set():
    for mask in load([*EXACT.values(), encoded(DISC * 255, "JPEG")]):
        np.testing.assert_array_equal(mask, DISC)


def test_noise_and_blur_are_not_foreground_and_a_faint_mask_is_kept():
    blurred = Image.fromarray(DISC * 255).filter(ImageFilter.GaussianBlur(1.5))
    faint = encoded(DISC * 20, "JPEG", quality=95)
    assert (load([encoded(blurred)])[0] != DISC).sum() < 12
    assert [mask.sum() for mask in load([encoded(DISC * 255, "JPEG", quality=60), faint])] == [DISC.sum()] * 2


def test_values_are_mapped_as_the_user_says():
    values = (X // 10).astype(np.uint8)
    (mask,) = load([encoded(values)], positive=["2"], ambiguous=["3"], ignore=["4"])
    assert mask[0, ::10].tolist() == [Label.NOT_P, Label.NOT_P, Label.P, Label.AMBIGUOUS, Label.IGNORE]
    colours = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])[X // 16]
    assert load([encoded(colours)], positive=["#00ff00"])[0][0, ::16].tolist() == [0, 0, 1]


def test_255_among_class_numbers_is_ignored():
    (mask,) = load([encoded(np.where(Y < 4, np.uint8(255), DISC))])
    np.testing.assert_array_equal(mask, np.where(Y < 4, Label.IGNORE, DISC))


def test_masks_without_a_zero_need_positive():
    with pytest.raises(UserError, match="hold 1, 2 and no 0"):
        load([encoded(DISC + 1)])


def test_a_tiny_lesion_survives_shrinking():
    assert load([encoded((X == 30) & (Y == 7))], size=8)[0][1, 5] == Label.P


@pytest.mark.parametrize(
    "layout",
    [
        {"images/1.jpg": ["masks/1.png"], "images/1_2.jpg": ["masks/1_2.png"]},
        {"a/x (1).jpg": ["a/x (1)_mask.png", "a/x (1)_MASK_1.png"], "a/x (11).jpg": ["a/x (11)_mask.png"]},
        {"train/img/1.png": ["train/gt/1.png"], "test/img/1.png": ["test/gt/1.png"]},
        {"train_images/1.png": ["train_masks/1.png"], "test_images/1.png": ["test_masks/1.png"]},
        {"Input/I_1.jpg": ["GroundTruth/I_1_segmentation.png"], "Input/I_2.jpg": []},
        {"a/images/a.png": ["a/masks/p.png", "a/masks/q.png"], "b/images/b.png": ["b/masks/p.png"]},
        {f"case{at}/image.png": [f"case{at}/mask.png"] for at in range(20)},
        {"seg/image_1.tif": ["seg/mask_1.tif"], "seg/image_2.tif": ["seg/mask_2.tif"]},
        {"seg_train/images/1.png": ["seg_train/masks/1.png"], "seg_test/images/1.png": []},
        {"a/images/1.png": ["a/masks/1.png"], "b/images/1.png": ["b/masks/1.png"]},
    ],
)
def test_masks_find_their_images(layout):
    names = [*layout, *(mask for masks in layout.values() for mask in masks)]
    pairs, unmatched = pair_masks([SourceFile(name, locate(name), 0) for name in names], None)
    assert {image.name: [mask.name for mask in masks] for image, masks in pairs.items()} == layout
    assert not unmatched


@pytest.mark.parametrize(
    "names",
    [
        ["train/images/1.png", "test/masks/1.png"],
        ["a/images/1.png", "b/images/2.png", "b/masks/1.png"],
        ["images/1.png", "images/1_1.png", "masks/1_1.png", "masks/1_2.png"],
    ],
)
def test_a_mask_whose_image_is_missing_does_not_take_another(names):
    pairs, unmatched = pair_masks([SourceFile(name, locate(name), 0) for name in names], None)
    assert [mask.name for mask in unmatched] == names[-1:]
    assert not next(iter(pairs.values()))


def test_255_that_is_void_in_only_half_of_the_masks_is_asked_about():
    with pytest.raises(UserError, match="ignore=255"):
        load([encoded(np.where(Y < 4, np.uint8(255), DISC)), encoded(DISC * 255)])


def test_naming_one_of_two_spellings_of_p_is_refused():
    with pytest.raises(UserError, match="name both"):
        load([encoded(DISC), encoded(DISC * 255)], positive=["255"])
