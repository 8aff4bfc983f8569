"""diffusers' models and pipelines are saved as transformers' models are."""

from memplan.virtual.skipping import skip_saves


def install() -> None:
    skip_saves("diffusers.models.modeling_utils:ModelMixin", "save_pretrained push_to_hub")
    skip_saves("diffusers.pipelines.pipeline_utils:DiffusionPipeline", "save_pretrained push_to_hub")
