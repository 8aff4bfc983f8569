import bitsandbytes
import peft
import small_llama
import torch
import torchao.optim
from peaks import blocks, for_each, measured, train
from torchao import quantization
from torchao.float8 import convert_to_float8_training
from transformers import BitsAndBytesConfig


@for_each(
    "lora",
    nf4={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    int8={"load_in_8bit": True},
)
def _(**options):
    model = peft.prepare_model_for_kbit_training(small_llama.load(quantization_config=BitsAndBytesConfig(**options)))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    model(small_llama.tokens(2, 256), labels=small_llama.tokens(2, 256)).loss.backward()


@for_each(
    "optimizer",
    adamw_8bit={"kind": bitsandbytes.optim.AdamW8bit},
    paged_adamw={"kind": bitsandbytes.optim.PagedAdamW32bit},
    lion_8bit={"kind": bitsandbytes.optim.Lion8bit},
    torchao_8bit={"kind": torchao.optim.AdamW8bit},
)
def _(kind):
    model = blocks().cuda()
    train(model, kind(model.parameters()), 64, 1024)


@for_each(
    "torchao",
    int8_weights={"config": quantization.Int8WeightOnlyConfig()},
    int8_dynamic={"config": quantization.Int8DynamicActivationInt8WeightConfig()},
    float8_dynamic={"config": quantization.Float8DynamicActivationFloat8WeightConfig()},
    int4_weights={"config": quantization.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")},
)
@torch.no_grad()
def _(config):
    model = blocks().to("cuda", torch.bfloat16)
    quantization.quantize_(model, config)
    model(torch.ones(8192, 1024, device="cuda", dtype=torch.bfloat16))


@measured
def torchao_float8_training():
    model = convert_to_float8_training(blocks().to("cuda", torch.bfloat16))
    train(model, torch.optim.SGD(model.parameters()), 4096, 1024, dtype=torch.bfloat16)
