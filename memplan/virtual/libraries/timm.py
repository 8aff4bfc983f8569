"""timm builds a model whole before it copies pretrained weights into it, so it needs none."""

from memplan.patching import patch


def skip_weights() -> None:
    patch("timm.models._builder", "load_pretrained load_custom_pretrained", lambda *args, **kwargs: None)
