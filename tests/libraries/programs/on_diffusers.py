import tempfile

import diffusers
import torch
from peaks import for_each

FOLDER = tempfile.mkdtemp()
PARTS = {
    "unet": diffusers.UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[128, 256],
        layers_per_block=1,
        sample_size=64,
    ),
    "vae": diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[64, 64],
    ),
}
for name, part in PARTS.items():
    part.save_config(f"{FOLDER}/{name}")
    part.save_pretrained(f"{FOLDER}/{name}")


@for_each(
    "pipeline",
    on_gpu={"place": lambda pipeline: pipeline.to("cuda")},
    models_offloaded={"place": lambda pipeline: pipeline.enable_model_cpu_offload()},
    layers_offloaded={"place": lambda pipeline: pipeline.enable_sequential_cpu_offload()},
    euler={"place": lambda pipeline: pipeline.to("cuda"), "scheduler": diffusers.EulerDiscreteScheduler},
    dpm={"place": lambda pipeline: pipeline.to("cuda"), "scheduler": diffusers.DPMSolverMultistepScheduler},
)
def _(place, scheduler=diffusers.PNDMScheduler):
    pipeline = diffusers.StableDiffusionPipeline(
        **{name: type(part).from_pretrained(FOLDER, subfolder=name, dtype=torch.half) for name, part in PARTS.items()},
        **dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"]),
        scheduler=scheduler(steps_offset=1),
        requires_safety_checker=False,
    )
    place(pipeline)
    text = torch.ones(4, 77, 1280, device="cuda", dtype=torch.half)
    seed = torch.Generator("cuda").manual_seed(0)
    pipeline(prompt_embeds=text, negative_prompt_embeds=text, num_inference_steps=4, generator=seed)
