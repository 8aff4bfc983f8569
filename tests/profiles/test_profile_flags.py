"""What the flags of an entry are taken to mean."""

import zlib

import pytest

from memplan import BadInputError
from memplan.child.worker import worker
from memplan.profiles.flags.model_names import VISION_LIBRARIES, find_model
from memplan.records.model_reference import name_meant
from memplan.reports.wording import sentence, sentences
from tests.support.profile_samples import read


def only(flags):
    (found,) = read("job.sh", f"python train.py {flags}\n")
    return found


@pytest.mark.parametrize(
    "flags",
    [
        "--model resnet50 --batch-size 48",
        "-a resnet50 -b 48",
        "--arch=ResNet50 --batch_size=48",
        "--network resnet-50 -b48",
        "model=resnet50 train.batch_size=48",
        "--model resnet18 -b 8 --model resnet50 -b 48.0",
        "/data/imagenet --model 'resnet50' --batchSize \"48\" --lr 1e-3 --epochs 90 -j 8 --output-dir $RESULTS/run",
    ],
)
def test_spellings_of_model_and_batch(flags):
    found = only(flags)
    assert (found.workload.model, found.batch_size, found.doubts) == ("resnet50", 48, ())


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("", "precision", "fp32"),
        ("--half", "precision", "fp16"),
        ("--fp16 1", "precision", "fp16"),
        ("--fp16 0", "precision", "fp32"),
        ("--fp16=False", "precision", "fp32"),
        ("--fp16=$HALF", "precision", "fp32"),
        ("--amp /data/imagenet", "precision", "fp16"),
        ("--amp --amp-dtype bfloat16", "precision", "bf16"),
        ("--amp-dtype bfloat16", "precision", "fp32"),
        ("--amp --no-amp", "precision", "fp32"),
        ("--opt-level O0", "precision", "fp32"),
        ("--opt-level O2", "precision", "fp16"),
        ("--precision bf16-mixed", "precision", "bf16"),
        ("--precision tf32", "precision", "fp32"),
        ("--precision $P", "precision", "fp32"),
        ("", "optimizer", "adamw"),
        ("--opt sgd", "optimizer", "sgd"),
        ("--opt rmsprop", "optimizer", "adamw"),
        ("--img-size 384", "input_shape", (3, 384, 384)),
        ("--input-size 3 320 256", "input_shape", (3, 320, 256)),
        ("--image_size=320x256", "input_shape", (3, 320, 256)),
        ("--input-shape 320,256,3", "input_shape", (3, 320, 256)),
        ("--img-size 384 --crop-size 176", "input_shape", (3, 384, 384)),
        ("--channels-last", "channels_last", True),
        ("--grad-checkpointing", "checkpointing", True),
        ("--grad-accum-steps 8", "accumulate", 8),
        ("--test-only", "mode", "infer"),
        ("--gpus 4", "strategy", "ddp"),
        ("--strategy fsdp --devices 8", "gpus", 8),
        ("--fsdp --gpus 8", "strategy", "fsdp"),
        ("--fsdp", "strategy", "ddp"),
        ("--cuda-graph", "cuda_graph", True),
        ("--torchcompile", "compile", True),
        ("--compile=False", "compile", False),
        ("--gpus 1", "strategy", None),
        ("--val-batch-size 8 --num-classes 10 --torchscript", "mode", "train"),
    ],
)
def test_a_flag_sets_its_field(flags, field, value):
    found = only(f"--model resnet50 -b 8 {flags}")
    assert (getattr(found.workload, field), found.doubts) == (value, ())


@pytest.mark.parametrize(
    "flags",
    [
        "--model-ema",
        "--model-ema-decay 0.99",
        "--val-batch-size 512",
        "--val-crop-size 600",
        "--opt shampoo",
        "--img-size large",
        "--train-res 448",
        "--num-classes 21843",
        "--teacher-path /models/big",
        "--config big.yaml",
        "--precision fp8",
        "--never-heard-of-it",
        "--aug_num 4",
        "--aug-multiplicity 16",
        "--ref-model-name vit_h_14",
        "--deterministic",
        "--number-of-experts 8",
        "--data-device cuda",
        "--cache gpu",
        "--output-attentions",
        "--unroll-iters 20",
        "--per-sample-clip",
        "--num-train-views 4",
        "--dataset cityscapes",
        "xlarge",
        "--time-steps 8",
        "--lr-size 64",
        "--use-checkpoint",
        "--data-config data.cfg",
        "--cache-on-gpu",
        "--loader dali",
        "--torchcompile aot_eager",
        "--fsdp shard_grad_op",
        "$(<conf/more.txt)",
        "--precision=",
        "$EXTRA",
        "--pretrained $EXTRA_ARGS",
        "--pretrained aug.crop=512",
        "val.batch_size=512",
        "\N{EN DASH}img-size",
    ],
)
def test_a_flag_that_could_change_memory_is_named_as_a_doubt(flags):
    assert flags.removeprefix("--pretrained ").replace("=", " ").split()[0] in sentences(
        only(f"--model resnet50 -b 8 {flags}").doubts
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--learning_rate 0.1 --weight-decay 1e-4 --momentum 0.9 --lr-warmup-epochs 5 --min-lr 0 --sched cosine",
        "--num_workers 8 --pin-memory --data-path /d --dataset imagenet --train-dir /d/t --no-shuffle",
        "--save-every 5 --checkpoint-dir c --resume last.pt --log_interval 10 --wandb-project p --exp_name a",
        "--mixup-alpha 0.2 --label-smoothing 0.1 --auto-augment ra --drop-path 0.1 --clip-grad-norm 1 --seed 3",
        "train --num-epochs 9 --max_steps 100 --eval-interval 1 --master_port 1234 --local_rank 0 --manualSeed 1",
    ],
)
def test_a_flag_that_is_known_as_a_whole_is_harmless(flags):
    assert only(f"--model resnet50 -b 8 {flags}").doubts == ()


@pytest.mark.parametrize(
    ("flags", "shape", "shares"),
    [
        ("--dataset CIFAR100", (3, 32, 32), 1),
        ("/data/tiny-imagenet-200", (3, 64, 64), 1),
        ("--multiprocessing-distributed", None, 16),
        ("--gpu-ids 0,1", None, 16),
    ],
)
def test_what_is_assumed_has_a_lightest_reading(flags, shape, shares):
    lightest = only(f"--model resnet50 -b 8 {flags}").lightest
    assert (lightest.workload.input_shape, lightest.shares, lightest.workload.strategy) == (shape, shares, None)


def test_what_is_given_is_not_assumed():
    assert only("--model resnet50 -b 8 --dataset cifar10 --img-size 224").lightest is None
    assert read("p.sh", "torchrun --nproc_per_node 2 t.py --model resnet50 -b 8")[0].lightest is None


def test_open_points_are_printed():
    notes = sentences(only("--model resnet50 -b 8 --devices 0,1").findings)
    assert all(word in notes for word in ("fp32", "AdamW", "DDP"))


@pytest.mark.parametrize("name", ["resnet5O", "resent50", "densnet121", "vgg61", "convnext_larg", "timm:resnet5O"])
def test_a_near_miss_is_bad_input(name):
    with pytest.raises(BadInputError, match=r"job.sh:1: .*Did you mean"):
        only(f"--model {name} -b 8")


@pytest.mark.parametrize(
    "name", ["GRU", "Bert", "T5", "Reformer", "Whisper", "DimeNet", "org/resnet5O", "net.py:build", "raft_small", "$M"]
)
def test_another_model_is_unknown(name):
    found = only(f"--model {name} -b 8")
    assert found.workload is None and name in sentence(found.doubts[0])


@pytest.mark.parametrize(
    "name",
    [
        "resnet20",
        "ResNet-110",
        "resnet1202",
        "densenet100",
        "wide_resnet28_10",
        "vit_s_16",
        "iresnet50",
        "resnest50",
        "resnext50",
        "mobilenetv1",
    ],
)
def test_another_member_of_a_known_family_is_no_typo(name):
    assert only(f"--model {name} -b 8").doubts[0].kind.name == "MODEL_UNKNOWN"


def test_a_name_that_only_timm_has_is_timms():
    assert only("--model focalnet_base_lrf -b 8").workload.model == "timm:focalnet_base_lrf"


@pytest.mark.parametrize("batch", ["0", "-4", "many", "1.5", "1,024", "99999999999"])
def test_a_batch_that_is_no_count_is_bad_input(batch):
    with pytest.raises(BadInputError, match="must be a whole number"):
        only(f"--model resnet50 --batch-size={batch}")


@pytest.mark.parametrize("flags", ["--no-cuda", "--device cpu"])
def test_a_job_on_the_cpu_is_skipped(flags):
    assert only(f"--model resnet50 -b 8 {flags}").skip


@pytest.mark.parametrize("library", VISION_LIBRARIES)
def test_every_name_of_a_library_means_that_very_model(library):
    with worker("names") as child:
        names = child.call(f"memplan.models.vision:{library}_models", timeout_s=120)
    for name in (name for name, family in names.items() if family != "other"):
        assert find_model(name).name.removeprefix("timm:") == name
    for name in [name for name in names if library == "torchvision" or zlib.crc32(name.encode()) % 20 == 0]:
        assert name_meant(name.upper().replace("_", "-"), names) == name
