"""Models from torchvision and timm, by name."""

import os
import re
import warnings
from typing import Any

from torch import nn

from memplan.errors import BadInputError, did_you_mean
from memplan.jobs.detection import detection_job
from memplan.jobs.extras import import_extra
from memplan.jobs.job import Job, dense_job
from memplan.jobs.model_lists import timm_models
from memplan.records.workload import Workload

VIDEO_FRAMES = 16


def torchvision_job(spelling: str, workload: Workload) -> Job:
    from torchvision import models

    name = _torchvision_name(spelling, models)
    # These would otherwise download a pretrained backbone.
    is_detector = name in models.list_models(models.detection)
    options = {"weights_backbone": None} if is_detector or name in models.list_models(models.segmentation) else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about how weights are initialised, which is of no matter here
        model = models.get_model(name, weights=None, **options)
    if is_detector:
        return detection_job(model, workload)
    return dense_job(model, _checked_shape(_torchvision_shape(name, model, models), workload), workload)


def _torchvision_name(spelling: str, models: Any) -> str:
    families = models, models.segmentation, models.detection, models.video
    supported = [name for family in families for name in models.list_models(family)]
    name = {_letters_and_digits(name): name for name in models.list_models()}.get(_letters_and_digits(spelling))
    if name is None:
        raise BadInputError(
            f"Unknown model {spelling!r}.{_with_its_prefix(spelling) or did_you_mean(spelling, supported)} "
            "A model is a torchvision name, timm:NAME, hf:ID_OR_FOLDER or file.py:factory."
        )
    if name not in supported:
        raise BadInputError(
            f"{name} is not one of torchvision's classification, segmentation, detection or video models. "
            "Describe it with a factory that returns memplan.Task(model, make_batch, loss)."
        )
    return name


def _with_its_prefix(spelling: str) -> str:
    """A hint for a name that belongs to another library."""
    if re.fullmatch(r"[\w.-]+/[\w.-]+", spelling) or os.path.isfile(f"{spelling}/config.json"):  # noqa: PTH113 (it never raises)
        return f" Did you mean hf:{spelling}?"
    return f" Did you mean timm:{spelling}?" if spelling.partition(".")[0] in timm_models() else ""


def _checked_shape(usual: tuple[int, ...], workload: Workload) -> tuple[int, ...]:
    shape = workload.input_shape or usual
    if len(shape) != len(usual) or shape[0] != usual[0]:
        expected = f"{len(usual)} dimensions" if len(shape) != len(usual) else f"{usual[0]} channels"
        raise BadInputError(
            f"{workload.name} cannot take samples of shape {','.join(map(str, shape))}: expected {expected}. "
            f"--input-shape is one sample with its channels first, such as {','.join(map(str, usual))}."
        )
    return shape


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())


def _torchvision_shape(name: str, model: nn.Module, models: Any) -> tuple[int, ...]:
    """The size that the model is built for or, failing that, the one its default weights were made for."""
    preset = models.get_model_weights(name).DEFAULT.transforms.keywords
    size = getattr(model, "image_size", None) or preset.get("crop_size") or preset["resize_size"]
    sides = (size, size) if isinstance(size, int) else tuple(size)
    return (3, VIDEO_FRAMES, *sides) if name in models.list_models(models.video) else (3, *sides)


def timm_job(name: str, workload: Workload) -> Job:
    timm = import_extra("timm", extra="timm", needed_for=f"timm:{name}")
    if not timm.is_model(name):
        raise BadInputError(f"Unknown timm model {name!r}.{did_you_mean(name, timm.list_models())}")
    model = timm.create_model(name, pretrained=False)
    return dense_job(model, _checked_shape(tuple(model.pretrained_cfg["input_size"]), workload), workload)
