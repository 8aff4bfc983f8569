"""What the name of a data set says about the size of its images, where no flag gives one."""

import re

_SMALL_SIDES = {
    r"cifar-?(?:10|100)?|svhn|cinic-?10|gtsrb|imagenet-?32": 32,
    r"(?:fashion-?|[kef])?mnist": 28,
    r"tiny-?imagenet(?:-?200)?|imagenet-?64|eurosat": 64,
    r"mini-?imagenet": 84,
    r"stl-?10": 96,
}
_LARGE = r"(?:ms-?)?coco|cityscapes|ade-?20k|(?:pascal-?)?voc|kitti|nuscenes|div2k|kinetics|ucf-?101|mapillary|ffhq"
_USUAL = r"imagenet(?:-?1k|-?100)?|ilsvrc|imagenette|fake"


def small_side(text: str) -> int | None:
    """Scripts either train on such images as they are, or scale them up to the model's own size."""
    return next((side for names, side in _SMALL_SIDES.items() if _names(names, text)), None)


def has_large_images(text: str) -> bool:
    return _names(_LARGE, text)


def is_known_data_set(text: str) -> bool:
    return bool(small_side(text)) or has_large_images(text) or _names(_USUAL, text)


def _names(names: str, text: str) -> bool:
    """As a value, or as a part of a path."""
    return bool(re.search(rf"(?<![a-z])(?:{names})(?![a-z])", text.lower().replace("_", "-")))
