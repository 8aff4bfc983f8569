"""The names of the models that are installed. The worker process calls these, since they import torch."""

from importlib.util import find_spec


def torchvision_models() -> dict[str, str]:
    """Each name with its family, such as `segmentation`."""
    from torchvision import models

    families = {"classification": models} | {
        name: getattr(models, name) for name in ("segmentation", "detection", "video")
    }
    supported = {name: family for family, module in families.items() for name in models.list_models(module)}
    return dict.fromkeys(models.list_models(), "other") | supported


def timm_models() -> dict[str, str]:
    if find_spec("timm") is None:
        return {}
    import timm

    return dict.fromkeys(timm.list_models(), "classification")
