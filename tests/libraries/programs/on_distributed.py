import torch
from peaks import blocks, for_each, join_world, measured, train
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, parallel

join_world(4)
mesh = init_device_mesh("cuda", (4,))


@for_each(
    "fsdp1",
    full={},
    original_parameters={"use_orig_params": True, "mixed_precision": fsdp.MixedPrecision(param_dtype=torch.bfloat16)},
    gradients_only={"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
    offloaded={"cpu_offload": fsdp.CPUOffload(offload_params=True)},
)
def _(**options):
    policy = ModuleWrapPolicy([torch.nn.Sequential])
    model = fsdp.FullyShardedDataParallel(blocks(), auto_wrap_policy=policy, device_id=0, **options)
    train(model, torch.optim.AdamW(model.parameters()), 512, 1024)
    model.state_dict()


@for_each("fsdp2", from_meta={}, offloaded={"offload_policy": fsdp.CPUOffloadPolicy()})
def _(**options):
    with torch.device("meta"):
        model = blocks()
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    model.to_empty(device="cpu" if options else "cuda")
    for parameter in () if options else model.parameters():
        torch.nn.init.normal_(parameter)
    train(model, torch.optim.AdamW(model.parameters()), 512, 1024)


@measured
def sequence_parallel():
    model = blocks().cuda()
    plan = {
        "*.0": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "*.2": parallel.RowwiseParallel(output_layouts=Shard(0)),
    }
    train(parallel.parallelize_module(model, mesh, plan), torch.optim.AdamW(model.parameters()), 512, 1024)


@measured
def sharded_optimizer():
    model = blocks().cuda()
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), 512, 1024)


@for_each("pipeline", gpipe={"kind": pipelining.ScheduleGPipe}, one_each_way={"kind": pipelining.Schedule1F1B})
def _(kind):
    model, part = blocks().cuda(), torch.ones(256, 1024, device="cuda")
    stage = pipelining.PipelineStage(model, 0, 4, torch.device("cuda", 0), part, model(part))
    schedule = kind(stage, 8, loss_fn=torch.nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(torch.ones(2048, 1024, device="cuda"))
