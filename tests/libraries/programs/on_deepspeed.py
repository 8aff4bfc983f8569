import deepspeed
import torch
from peaks import blocks, for_each, join_world

join_world(4)
ON_HOST = {"device": "cpu", "pin_memory": True}
ADAM = {"type": "AdamW", "params": {"lr": 1e-6}}


@for_each(
    "zero",
    stage_1={"stage": 1},
    stage_2={"stage": 2, "precision": "fp16", "overlap_comm": True},
    stage_2_offloaded={"stage": 2, "offload_optimizer": ON_HOST},
    stage_3={"stage": 3},
    stage_3_offloaded={"stage": 3, "offload_optimizer": ON_HOST, "offload_param": ON_HOST},
    own_optimizer={"stage": 2, "optimizer": ADAM},
)
def _(precision="bf16", optimizer=None, **zero):
    settings = {
        "train_micro_batch_size_per_gpu": 512,
        "gradient_clipping": 1.0,
        precision: {"enabled": True, **({"initial_scale_power": 4} if precision == "fp16" else {})},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"reduce_bucket_size": 10**7, **zero},
    }
    model = blocks()
    given = {} if optimizer else {"optimizer": torch.optim.AdamW(model.parameters(), lr=1e-6)}
    engine, *_ = deepspeed.initialize(
        model=model, config=settings | ({"optimizer": optimizer} if optimizer else {}), **given
    )
    dtype = torch.half if precision == "fp16" else torch.bfloat16
    for _ in range(3):
        engine.backward(engine(torch.ones(512, 1024, device="cuda", dtype=dtype)).mean())
        engine.step()
    engine.destroy()
