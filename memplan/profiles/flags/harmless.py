"""Flags that have no bearing on GPU memory, and those that can only add to it.

A flag is harmless only if all its words belong to one topic. `--num-workers` does; `--aug-num` does not.
"""

import re
from functools import lru_cache

from memplan.profiles.flags.data_sets import is_known_data_set
from memplan.profiles.flags.spellings import is_unresolved, squeeze, words_of
from memplan.profiles.invocation import Argument

_GLUE = "no use enable disable with do is"
_PHASES = "train training val valid validation eval evaluation test"
_BOUNDS = "min max base init initial start end final peak total num n nb number of"
_PLACES = "dir directory path root folder file filename home prefix suffix"
_EVERY = "freq frequency interval every period step steps epoch epochs iter iters n strategy"
# For each topic, the words that name it, and those that may stand beside them.
_TOPICS = (
    (
        "lr blr learning sched schedule scheduler warmup cooldown milestones patience decay gamma",
        f"rate rates ratio factor type policy method mode step steps epoch epochs iters cycle cycles limit mul "
        f"noise pct power cosine linear constant scale backbone head layer kwargs k portion drop {_BOUNDS}",
    ),
    ("momentum nesterov wd decay beta1 beta2 betas eps epsilon dampening", "weight adam opt optim sgd norm bias bn"),
    ("clip clipping", "grad gradient norm val value mode max"),
    ("epoch epochs nepochs niter iterations iters steps duration timeout", f"{_BOUNDS} {_PHASES} ddp"),
    ("patience stopping stop", "early threshold delta min"),
    ("seed seeds", "random manual data rng global"),
    ("resume pretrained pretrain weights", f"auto from checkpoint ckpt epoch ignore skip data {_PLACES}"),
    (
        "workers worker threads cpus",
        f"{_BOUNDS} {_PHASES} data loader dataloader persistent preprocessing dataset cpu",
    ),
    ("pin shuffle sampler loader dataloader", f"mem memory data ra drop last {_PHASES}"),
    (
        "data dataset datasets dataroot datadir split download synthetic dummy imagenet",
        f"name set list percentage url fake cache {_PLACES} {_PHASES}",
    ),
    (
        "dir directory path root folder file out outdir output outputs result results tmpdir scratch workdir savedir",
        f"work working tmp temp slurm job base run exp experiment home overwrite img image images label labels "
        f"annotation anno csv {_PLACES} {_PHASES}",
    ),
    ("cache", f"overwrite hf {_PLACES}"),
    (
        "save checkpoint checkpoints ckpt snapshot recovery",
        f"best last init initial only model total limit keep hist safetensors {_PLACES} {_EVERY}",
    ),
    (
        "log logs logdir logfile logging logger print report verbose verbosity quiet silent stdout progress tqdm",
        f"to level name first bar wandb tensorboard csv loss {_PLACES} {_EVERY}",
    ),
    ("eval evaluate evaluation val valid validate validation test", f"{_EVERY} check metric delay"),
    ("metric", "for best model name"),
    (
        "wandb tensorboard tb mlflow comet neptune swanlab trackio project experiment exp run job tag tags comment",
        f"name id entity group mode offline key api space log logging tracking uri type resume {_PLACES}",
    ),
    ("hub", "push to model id token strategy private repo revision"),
    ("port addr address rank", "master local node main process ip machine"),
    ("tf32", "allow"),
    ("aug augment augmentation autoaugment randaugment randaug aa", "auto rand data policy magnitude severity"),
    ("mixup cutmix", "alpha prob mode switch off epoch minmax"),
    ("smoothing", "label factor"),
    ("reprob remode recount resplit erase jitter flip hflip vflip interpolation", f"random color prob {_PHASES}"),
    ("mean std", "img image"),
    ("drop dropout", "rate path prob connect last"),
    ("syncbn sync", "bn batchnorm"),
)
_VOCABULARY = [(set(names.split()), {*names.split(), *beside.split(), *_GLUE.split()}) for names, beside in _TOPICS]
# Known as a whole, however their words are run together.
_WHOLE = re.compile(
    r"j|p|name|id|number|repeat|modeldir|threshold|(do)?(train|eval|evaluate|validate)|(no)?checks|maxgradnorm|(lr|sched(uler)?|decay)?(decay)?stepsize|croppct"
    r"|valresizesize|(use)?(cuda|gpu)|gpuid|noprefetcher|(static|dynamic)?lossscale|(num|n|max)(workers|epochs|iters?)"
    r"|(learningrate|weightdecay|manualseed|printfreq|logfreq|loginterval|startepoch|outputdir|outf|datapath)"
    r"|ra(reps|magnitude)|(auto|trivial)augment(wide)?"
)
_LOOK_ALIKES = ("usecheckpoint", "useckpt", "enablecheckpoint", "usecache")
"""These are about activations."""
_ADDING = re.compile(r"(use )?((model )?ema|swa)( (decay|steps|warmup|start|lr|rate))*|(teacher|distill\w*|kd)( \w+)*")
_ON_THE_GPU = re.compile(r"(?:\w+-)*(?:dali|cuda|gpu)(?:[-:]\w+)*")
_SUBCOMMANDS = ("fit", "run", "main", "pretrain", "finetune")


@lru_cache(maxsize=4096)
def is_harmless(flag: str) -> bool:
    words = set(words_of(flag))
    is_one_topic = any(words & names and words <= allowed for names, allowed in _VOCABULARY)
    is_one_topic &= squeeze(flag) not in _LOOK_ALIKES
    return is_one_topic or bool(_WHOLE.fullmatch(squeeze(flag)))


def only_adds(flag: str) -> bool:
    """Such as a second copy of the model. Any other unread flag might as well save memory."""
    return bool(_ADDING.fullmatch(" ".join(words_of(flag))))


def has_no_bearing(argument: Argument) -> bool:
    if not argument.flag:
        return _is_harmless_positional(str(argument))
    value = argument.value.text.strip().lower() if argument.value else ""
    is_about_data = bool(
        {"loader", "dataloader", "data", "dataset", "cache", "aug", "augment"} & set(words_of(argument.flag))
    )
    return is_harmless(argument.flag) and not (is_about_data and _ON_THE_GPU.fullmatch(value))


def _is_harmless_positional(text: str) -> bool:
    """A folder of data or a subcommand, but not a file of settings, a number or a variable that may hold flags."""
    if re.search(r"\.(ya?ml|json|toml|py|cfg|ini|gin)$|^[@\N{EN DASH}\N{EM DASH}]|^(\$\(|`).*[)`]$", text):
        return False
    if "/" in text or "\\" in text or text.startswith((".", "~")):
        return True
    return is_harmless(text) or (not is_unresolved(text) and (text.lower() in _SUBCOMMANDS or is_known_data_set(text)))
