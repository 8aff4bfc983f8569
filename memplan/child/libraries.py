"""Which libraries a child will import for a model, so that it can begin before it is asked."""


def libraries_for(model: object) -> tuple[str, ...]:
    if not isinstance(model, str):
        return ()
    if model.startswith("hf:"):
        return ("transformers.modeling_utils",)
    if model.startswith("timm:"):
        return ("timm",)
    return () if ":" in model else ("torchvision",)
