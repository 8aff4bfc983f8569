"""The sentence for each kind of finding: a template over its figures, or a function in `composed.py`."""

from collections.abc import Callable

from memplan.findings import Caution, Doubt, Finding, Kind, Note, Obstacle, Reason
from memplan.reports import composed
from memplan.reports.composed import AROUND_THE_GUARD, EVERY_TURN, FURTHER, NETWORK

_CANNOT_FOLLOW = "(at {where}), which memplan cannot follow."
_SHORTFALL = "it needs {needed_bytes:size} of the {available_bytes:size} available"
_SIZE_LIMIT = (
    "A kernel's size limit, not memory, is in the way: {operator} takes at most {bound:,} {unit}, "
    "and batch {batch_size:,} gives it {used:,}."
)
_PROBE_SIZE_LIMIT = "A kernel's size limit, not memory, stopped batch {batch_size}: {detail}"
PROBE_CAN_TELL = (
    *(Doubt.CUSTOM_OPERATOR, Obstacle.NO_META_KERNEL, Obstacle.SPARSE_TENSOR),
    *(Obstacle.SIZE_FROM_DATA, Obstacle.TENSOR_HANDED_OVER, Obstacle.CUDA_EXTENSION, Obstacle.BEYOND_VIRTUAL_GPU),
    *(Obstacle.REFUSES_INVENTED, Obstacle.SECOND_DERIVATIVE),
)
USE_A_PROBE = "On a machine with a GPU, --probe measures it."

SENTENCES: dict[Kind, str | Callable[[Finding], str]] = {
    Doubt.CUSTOM_OPERATOR: "{operator} is a custom operator: memplan counts what it returns, but cannot see what else "
    "it allocates.",
    Caution.COMPILER_GRAPHS: "torch.compile captures CUDA graphs in this mode. Their memory is taken for a pool that "
    "is never given back, with a copy of each input.",
    Doubt.OTHER_ALLOCATOR: "It uses {library}, whose GPU memory memplan cannot see. Use `fit --probe --black-box`.",
    Doubt.PATCH_MISSING: "memplan relies on {target}, which this release of its library lacks. Use one that has it.",
    Doubt.RELEASE_UNTRIED: "It runs on {library} {release}, and memplan knows the kernels of {first} to {last}.",
    Note.RELEASE_UNTRIED: "It runs on {library} {release}, and memplan was tried with {first} to {last}.",
    Obstacle.LIST_TOO_LONG: "It makes a list of up to {count:,} results at {where}, which are too many to invent.",
    Doubt.SIZES_INVENTED: "Its memory depends on numbers in its data, which were invented at {where}.",
    Doubt.STEP_GROWS: composed.step_grows,
    Doubt.TOO_FEW_STEPS: "An optimizer took {steps} steps, and its second needs the most. Raise --steps.",
    Doubt.ONLY_ONE_STEP: "An optimizer's second step needs more than its first. Take two, or return the function that "
    "takes one.",
    Doubt.STOPPED: composed.stopped,
    Doubt.BRANCH_UNREACHED: "`{code}` at {where} may hang on a loss, on the clock or on chance, and was not tried both "
    "ways. Fix its outcome for the check.",
    Doubt.BROKE_WHEN_HURRIED: f"It failed after turns of the loop at {{where}} were left out: {{error}}. {EVERY_TURN}",
    Doubt.BATCHES_UNSEEN: "The batches at {where} differ in size, and are too many to look at all. "
    f"Pad them to the largest size for the check. {FURTHER}",
    Doubt.DATA_WAITS_FOR_A_COUNT: "`{code}` at {where} may go otherwise for the batches that were not read. "
    f"{FURTHER}",
    Doubt.VALUES_UNTRIED: "A size hangs on the number at {where}, and the script ended before each of its values was "
    "tried. Fix it at its heaviest for the check.",
    Note.VALUES_SWEPT: "A drawn or invented number with few values took each in turn, and then kept the heaviest.",
    Doubt.STALE_VALUE: "What happens at {where} hangs on `{variable}`, which the turns that were left out would have "
    f"changed. {EVERY_TURN}",
    Doubt.FILES_UNWRITTEN: "It looks at files at {where}, to which the turns that were left out would have added. "
    + EVERY_TURN,
    Doubt.SWALLOWED: "It catches an error at {where} that an invented value may have caused, and goes on without the "
    "rest of that work: {error}",
    Doubt.RAN_OUT_AND_GAVE_UP: "It runs out of memory at {where}, catches that, and does no more work afterwards.",
    Doubt.RANKS_UNSEEN: "Its ranks can differ, and {count:,} of them were not run.",
    Doubt.RANK_FAILED: "Rank {rank} may differ from the first, and could not be followed. {error}",
    Doubt.COMMUNICATION_HOOK: "The communication hook at {where} can allocate, and is not followed.",
    Doubt.LATE_ALLOCATOR_OPTIONS: "It changes the allocator's options at {where}, after its first allocation. Set them "
    "in PYTORCH_CUDA_ALLOC_CONF.",
    Doubt.OTHER_WAY_FAILED: "What it does at {where} hangs on its data or the clock, and the other way could not be "
    "followed. {error}",
    Doubt.FAILS_IF_TAKEN: composed.fails_if_taken,
    Doubt.FAILS_AT_BOUND: "It runs out of memory only by a figure that is taken at its largest.",
    Doubt.IMAGE_SIZE_INVENTED: "The transform of {name} does not fix the size of its images, so the size was invented.",
    Doubt.SEVERAL_PROCESSES: "Several processes use the GPU at once, and memplan sizes only one.",
    Doubt.GUARD_REFUSED: f"The guard had to refuse {{what:few}}, so a real run may do more. {AROUND_THE_GUARD}",
    Doubt.UNANSWERED: "It wanted an answer to {what:few}, which was held back, so a real run may do more. " + NETWORK,
    Doubt.FAILED_BEHIND_GUARD: composed.failed_behind_guard,
    Doubt.ALLOCATOR_OPTIONS: "The allocator model does not follow {options:list}.",
    Doubt.CARDS_UNTRIED: "The program asks which card it has, so each needs a run of its own, and {runs} got one. "
    "`memplan run --gpu CARD` tries another.",
    Doubt.LACKS_BF16: "The program uses bf16, which {card} lacks: it fails there, or is emulated.",
    Doubt.PROBE_CONTRADICTS: "Batch {batch_size} failed on the GPU, against the prediction.",
    Doubt.LOG_CONTRADICTS: "Batch {batch_size} of this workload is predicted to fit, yet the job failed, so it holds "
    "more than was described. Check the precision, optimizer and input size, and look for tensors kept between steps.",
    Doubt.REFUSED: "{error}",
    Doubt.UNREAD_FLAGS: "memplan cannot account for {flags:list} (--ignore-flag passes a harmless flag).",
    Doubt.UNREAD_VALUE: "memplan cannot account for {argument}.",
    Doubt.NO_MODEL: "It names no model.",
    Doubt.SEVERAL_MODELS: "It names several models: {names:list}.",
    Doubt.MODEL_UNRESOLVED: "Its model, {name}, is known only when it runs.",
    Doubt.MODEL_UNKNOWN: "{name} is not a model of {libraries:either} that memplan can build.",
    Doubt.NO_BATCH_SIZE: "It gives no batch size.",
    Doubt.BATCH_SIZE_UNRESOLVED: "Its batch size, {argument}, is known only when it runs.",
    Doubt.VALIDATION_BATCH: "memplan cannot account for {argument}, which may exceed the training batch.",
    Doubt.COMMAND_MISSES_BATCH: "Its command in the config has no {{batch}} or {{args}}, so it would miss the batch "
    "size.",
    Doubt.HERE_DOCUMENT: "It is in a here-document, which memplan does not read.",
    Doubt.DEEPSPEED: "It runs under DeepSpeed, which memplan does not follow.",
    Doubt.JOBS_SHARE_A_GPU: "Its plan runs {jobs} jobs at once, which may share a GPU.",
    Doubt.TASKS_PILE_UP: "Each round of a loop leaves another copy of it running on one GPU, and the rounds cannot be "
    "counted. List the loop's values in the file, or `wait` in each round.",
    Doubt.ADDS_MEMORY: "memplan cannot account for {flags:list}, which takes more memory.",
    Doubt.IMAGE_SIZE_UNREAD: "It gives no image size, and {argument} suggests another than the model's own.",
    Doubt.ASSUMPTION_DECIDES: "Whether it fits hangs on an assumption.",
    Doubt.UNREAD_DECIDES: "As far as it was read it is too large, but what is unread may save memory.",
    Doubt.OTHER_TRAINING: "It is sized as plain fine-tuning, and {name} needs more.",
    Doubt.OTHER_YAML: "memplan does not know this kind of YAML. It reads that of milabench, transformers' Trainer, "
    "TRL, LLaMA-Factory, axolotl, ms-swift, torchtune, SkyPilot, Kubernetes and Compose. For any other job, use "
    "`memplan run`.",
    Doubt.HEAVIER_TRAINER: "Its settings would also suit {name}, which needs more and is not shown to fit. Name its "
    "`trainer` in the config or with --trainer, or check its launch line.",
    Note.HEAVIER_TRAINER_FITS: "Its settings would also suit {name}, which needs more and fits too.",
    Doubt.UNSIZED_PROGRAM: "It starts {name}, which uses the GPU and which memplan cannot size.",
    Doubt.SHARES_WITH_UNKNOWN: "It shares its GPU with {names:few}, whose need is not known.",
    Note.SHARES_GPU: "It shares its GPU with {count:,} more, for which {size_bytes:size} is set aside.",
    Obstacle.LIBRARY_MISSING: composed.library_missing,
    Note.REAL_TRAINER: "It is run by {trainer} of {library} {release}, on made-up rows.",
    Note.OWN_STEP_OF_TEXT: "This is a plain step. --trainer sft, dpo or grpo runs TRL's own trainer.",
    Note.PACKED: "The checkpoint's weights are packed in {bits} bits ({method}). Each is taken to be unpacked while "
    "it is used.",
    Note.UNPACKED_AT_FIRST_USE: "transformers unpacks a {method} checkpoint in its first forward pass, so its weights "
    "count at the chosen precision. vLLM keeps them packed: see `memplan serving`.",
    Note.DEQUANTIZED: "The checkpoint is in {method}, which is dequantised for training.",
    Doubt.NO_OWN_COMMAND: "The file has no command that would run it here.",
    Doubt.VARIABLE_UNSET: "Its command needs ${name}, which is not set.",
    Doubt.NEEDS_A_SHELL: "Its command has {word}, which only a shell could fill in.",
    Doubt.LAUNCHER_LEFT_OUT: "It was run as one process, without {name}. Its ranks would need more.",
    Obstacle.NO_META_KERNEL: "{operator} has no meta kernel, so memplan cannot tell what it allocates.",
    Obstacle.SPARSE_TENSOR: "memplan cannot follow {operator} on this kind of sparse or nested tensor.",
    Obstacle.SIZE_FROM_DATA: "The size of the result of {operator} depends on the data, which memplan lacks.",
    Obstacle.BINCOUNT_WITHOUT_LENGTH: "The size of the result of bincount depends on the data. Give it a minlength.",
    Obstacle.BUILT_ON_RANDOM_VALUES: "The model is built with {operator} on random values, which memplan skips.",
    Obstacle.GATED_MODEL: "The Hub keeps {url} behind a gate. memplan needs that small file, and no weights: accept "
    "the model's terms and run `hf auth login`, or load the model from a folder that holds the file.",
    Obstacle.TENSOR_HANDED_OVER: f"It hands a tensor to {{library}} {_CANNOT_FOLLOW}",
    Obstacle.CUDA_EXTENSION: f"It builds the CUDA extension {{name}} {_CANNOT_FOLLOW}",
    Obstacle.SECOND_DERIVATIVE: "It takes gradients of a recurrent layer with `create_graph`, as a gradient penalty "
    "does, and memplan cannot size their graph.",
    Obstacle.BEYOND_VIRTUAL_GPU: "memplan could not follow {library}, which is no fault of the job's: {error}.",
    Obstacle.FAILS_ON_INVENTED: "It fails on invented values, read at {where}: {error}",
    Obstacle.REFUSES_INVENTED: "It failed while it held results that memplan had invented: {error}.",
    Obstacle.MISSING_DATA: composed.missing_data,
    Obstacle.NEVER_USED_GPU: "The program never used the GPU. Does it need a flag such as --cuda?",
    Obstacle.NO_TORCH: "The program never used the GPU. It did not import torch, or ended abruptly. Other frameworks "
    "need `fit --probe --black-box`.",
    Obstacle.BLACK_BOX: "A black box is not traced.",
    Obstacle.UNGUARDED_PROCESS: "{name} loaded torch without memplan, and was stopped. memplan gets in through "
    "PYTHONPATH, so add to that variable and do not replace it, and leave out -I, -E and -S.",
    Obstacle.GUARD_IN_THE_WAY: f"It failed on a file, perhaps because of the guard: {{error}} {AROUND_THE_GUARD}",
    Obstacle.SCRATCH_FULL: "All that it writes goes to the temporary folder, which is full: {error} Point TMPDIR at a "
    "disk with room.",
    Obstacle.UNUSABLE_INTERPRETER: "memplan cannot run in {python} with torch {torch}: {error}.",
    Obstacle.PROCESS_DIED: "The process for {job} {how}.",
    Obstacle.WORKER_TIMED_OUT: "The process for {job} took more than {seconds:g} seconds.",
    Obstacle.PROGRAM_TIMED_OUT: "It was still running after {seconds:g} seconds; --timeout allows more.",
    Obstacle.BATCH_HAS_NO_EFFECT: "Its memory stops growing with {{batch}}. Has it enough samples for a large batch?",
    Obstacle.SIZE_HAS_NO_EFFECT: "Its memory does not grow with its {find}.",
    Obstacle.NOT_CALIBRATED: "{gpu} could not be measured: {detail}",
    Obstacle.NO_REFERENCE_FITS: "No reference workload fits on {gpu}. Are other processes using it?",
    Obstacle.BUG: "memplan failed on this program, which is a bug to report: {error}",
    Caution.SELECTION: "A selection depends on the data. It is taken to keep all it can, so the figures may be "
    "too high.",
    Caution.RAN_OUT_AND_WENT_ON: "It runs out of memory at {where} and catches that. The figures are for what it does "
    "then, on this card.",
    Caution.EAGER_FOR_COMPILED: "This is the eager figure: the compiled one could not be traced ({error}), and is "
    "mostly lower.",
    Caution.EAGER_FOR_TORCHSCRIPT: "TorchScript is sized as eager code, which needs as much or more.",
    Caution.WEIGHTS_UNTIED: "The checkpoint holds {name} beside the weight that it is tied to. A header cannot tell "
    "whether they are equal, so both are counted.",
    Caution.QUANTIZATION_IGNORED: "The config's quantization ({method}) is not followed: weights are counted at the "
    "chosen precision. memplan follows bitsandbytes, AWQ, GPTQ, FP8, MXFP4 and compressed-tensors, where the "
    "weights are frozen and the card can use them.",
    Caution.GROUPED_FP32_ATTENTION: "Attention with grouped queries in fp32 is counted with its whole matrix, as it "
    "was measured. From torch 2.14 on it can need less.",
    Caution.PRECISION_UNRESOLVED: "{argument} could be anything, so it is sized for fp32.",
    Caution.PRECISIONS_DISAGREE: "Its precision flags disagree, so it is sized for fp32.",
    Caution.NO_PRECISION: "No precision is given, so it is sized for fp32.",
    Caution.HALF_AS_AUTOCAST: "Half precision is sized as autocast, which needs more than half weights do.",
    Caution.OPTIMIZER_AS_ADAMW: "{argument} is sized as AdamW, which keeps at least as much state.",
    Caution.NO_OPTIMIZER: "No optimizer is given, so it is sized for AdamW.",
    Caution.WHOLE_BATCH_ON_EACH: "It spans several GPUs, so it is sized as DDP with the whole batch on each.",
    Caution.NO_SEQUENCE_LENGTH: "It sets no sequence length, so it is sized for the model's whole context.",
    Caution.WEIGHTS_AS_FP32: "It names no dtype, so its weights are sized in fp32. They may be loaded in half.",
    Caution.SAVINGS_IGNORED: "It is sized without what {flags:list} may save.",
    Caution.EXPERTS_STAY_UNPACKED: "Its experts are sized as unpacked from the forward pass to the backward one.",
    Caution.SECOND_LOSS: "Its loss is sized as a second one on a copy of the logits, the most that it can need.",
    Caution.MOST_DOCUMENTS: "Each sample is sized with {rows} documents, which is the most that are drawn for it.",
    Caution.LORA_ON_ALL: "It names no modules for LoRA, so it is sized with adapters on every linear layer.",
    Caution.TRAINER_ASSUMED: "Nothing shows that it uses TRL, so it is sized without TRL's loss and checkpointing.",
    Caution.WHOLE_LOGITS: "Its loss is sized with the whole logits of two answers in fp32, which is the most that it "
    "can need.",
    Caution.IMAGES_ASSUMED: "Each sample is taken to have one image, as large as its settings allow. `images` and "
    "`image_size` in the config say otherwise.",
    Caution.ACCUMULATION_UNRESOLVED: "{argument} could be anything, so it is sized with many batches in a step.",
    Caution.GPUS_UNSAID: "It does not say among how many GPUs it is sharded, so it is sized for {gpus}.",
    Caution.IMAGE_SIZE_ASSUMED: "It gives no image size, so it is sized at the model's own, though {argument} has "
    "smaller images.",
    Note.OWN_CHECKPOINTING: "Checkpointing is model.{call}.",
    Note.BLOCKS_CHECKPOINTED: composed.blocks_checkpointed,
    Note.LORA: "LoRA adapters of rank {rank} train in fp32 on {targets:few}; the rest is frozen.",
    Note.QUANTIZED: "The linear layers, which hold {share:.0%} of the weights, are in {scheme}. The rest is not.",
    Note.NO_PADDING: "No sequence is padded. Padded batches, with their attention mask, took 2% more in training.",
    Note.NO_KV_CACHE: "This is one forward pass, with no key-value cache. To generate text, use --mode generate.",
    Note.NEEDS_OLDER_BUILD: "From torch 2.14 on, the default wheel has no kernels for {card}: install the cu126 build.",
    Note.SHARDED: composed.sharded,
    Note.FSDP_CASTS: "Mixed precision is FSDP's policy, with gradients reduced in fp32.",
    Note.FSDP_AUTOCASTS: "Mixed precision is autocast, as the model has batch norm.",
    Note.BOXES: "Each image has {boxes} boxes, and all have one shape. A batch that mixes landscape with portrait is "
    "padded to a square, and needs more: group images by their aspect ratio.",
    Note.OTHER_HEAD: "The model is sized as {sized_as}; its config names {named}.",
    Note.TEXT_ONLY: "The model also takes images or audio, which need more. --images N counts images.",
    Note.COMPILED: "The compiled step keeps what AOTAutograd's partitioner saves; fused intermediates count as free.",
    Note.DATA_PARALLEL: "DataParallel over {replicas} GPUs is judged by the first, which is the fullest.",
    Note.BRANCHES_INVENTED: "Branches at {lines:few} were decided by invented values.",
    Note.BOTH_WAYS_TRIED: "Both ways were tried at {where}, and the larger that runs is shown.",
    Note.WEIGHTS_FROM_CONFIG: "No weights of {model} were at hand, so their shapes come from its config.",
    Note.PAGED_STATE: "The paged optimizer's state is not counted: the driver moves it to the host when it must.",
    Note.INT8_OUTLIERS: "{share:.1%} of the features of each int8 layer are taken to be outliers.",
    Note.FULL_LENGTH: "Each generation runs to its full length, and its tokens are invented.",
    Note.OPERATORS_UNCHECKED: "Never checked against a GPU, and counted by their results alone: {operators:list}.",
    Note.INSTALL_SKIPPED: "The notebook's `{line}` was skipped. Install what it needs beforehand.",
    Note.AID_MISSING: "This release of its library lacks {target}, so memplan follows it the slow way.",
    Note.METRICS_INVENTED: "The losses and metrics that the program printed or logged are invented.",
    Note.STATISTICS_INVENTED: (
        "The allocator's figures that it reads at {where} are invented, since turns were left out. "
        "--exhaustive gives the true ones."
    ),
    Note.LOADERS_UNREAD: "No batch was read from the loader made at {lines:few}.",
    Note.TURNS_LEFT_OUT: "Turns of the loop at {lines:few} were left out. Each repeats one that was run.",
    Note.ENDLESS: "The loop at {where} has no end of its own, and was ended once it had nothing new to do.",
    Note.BATCHES_SAMPLED: "The batches at {where} that were not read are taken to be like those that were.",
    Note.LARGEST_BATCH_STANDS_IN: "The batches at {where} vary, and the largest took the place of smaller ones.",
    Note.FULLEST_DEVICE: "It uses {devices} GPUs, and the fullest, cuda:{device}, is shown.",
    Note.FULLEST_RANK: "Ranks {ranks:few} were run, and the fullest, rank {rank}, is shown.",
    Note.PROBE_CUT_SHORT: "The probe ran only the first steps of the program, so it settles nothing about the rest.",
    Note.SMALL_MARGIN: "The margin is below the {usual:.1%} that memplan would hold back for this job and card.",
    Note.KERNEL_GUARD: "The kernel's guard ({how}) kept every process from changing your files.",
    Note.PYTHON_GUARD: "Python's guard, as asked, kept Python code from changing your files and reaching servers. It "
    "cannot catch shell lines, other programs, or C libraries such as h5py and libpq.",
    Note.NETWORK_OPEN: "The network was open, as asked, so whatever it sent has arrived.",
    Note.HELD_BACK: "Held back, and never sent: {what:many}.",
    Note.UNREACHABLE: "Could not be reached: {what:few}.",
    Note.FILES_LEFT: "New files left behind: {files:many}.",
    Note.FILES_READ_ONLY: "Read-only for the program, since the kernel has no overlay for it: {files:few}.",
    Note.FILES_THINNED: "To save space, older files of a series that the program wrote were replaced by one of them.",
    Note.BACKUPS_LEFT: "A file that the program read was changed past the guard, so what may be its backup was kept: "
    "{files:list}.",
    Note.FILES_DISCARDED: "Written to a scratch folder and discarded: {files:few}.",
    Note.FILES_SPARED: "Left in place, though the program changes, deletes or renames it: {files:few}.",
    Note.SAVE_SKIPPED: "{call} was skipped, so that no invented weights are saved.",
    Note.FAKE_DATA: "Blank images in {classes} classes stood in for the missing {name}.",
    Note.LARGEST_PROCESS: "{processes} processes used the GPU, and the largest is shown.",
    Note.OWN_ALLOCATOR_OPTIONS: "The allocator runs with the program's own settings: {options}.",
    Note.GENERIC_CARD: "The card is a generic recent one ({architecture}), with a cautious {context_bytes:size} for "
    "the CUDA context.",
    Note.CARD_FIGURES: "{card} has {capacity_bytes:size} ({capacity_evidence}), of which the CUDA context takes "
    "{context_bytes:size} ({context_evidence}). {remark}",
    Note.AMD_UNMEASURED: "No AMD card was measured: its kernels are taken to need what NVIDIA's do.",
    Note.NCCL: composed.nccl,
    Note.MARGIN: composed.margin,
    Note.CUDNN_BENCHMARK: composed.cudnn_benchmark,
    Note.EXTENT: composed.extent,
    Note.EVERY_CARD_OF_SIZE: "It is sized for the tightest of {vendor}'s {gigabytes:g} GB cards ({cards:list}). --gpu "
    "sizes for just one.",
    Reason.DEFAULT_LENGTH: "With no --{size}, that is for the default of {tokens:,} tokens. Give your own length.",
    Reason.DEFAULT_LENGTH_DECIDES: "The default length decides this: with no --{size} it is {tokens:,} tokens. "
    "At batch {batch_size}, up to {longest:,} tokens fit.",
    Reason.NO_LENGTH_FITS: "With no --{size} it is sized for a length of {tokens:,} tokens, but a shorter one would "
    "not help: in {precision}, batch {batch_size} with {shortest} tokens needs {needed_bytes:size} of "
    "{available_bytes:size}.",
    Reason.SOME_CARDS_FAIL: "Of this size it fits {fitting:list}, but not {failing:list}.",
    Note.NO_CARD_OF_SIZE: "No catalogued NVIDIA card of {gigabytes:g} GB runs {precision}, so PyTorch is taken to see "
    "{share:.0%} of that size.",
    Note.CARDS_WITHOUT_BF16: "The program uses bf16, which leaves out {cards:list}.",
    Note.WORLDS_SCALED: "FSDP was traced on 8 and on 64 GPUs, and scaled to the other powers of two. "
    "`fit --fewest-gpus-for` traces the very number.",
    Note.WARIEST_CARD: "{card}, with its margin of {margin:.1%}, decides the recommendation.",
    Note.FRAGMENTATION_DECIDES: "Larger batches can fail from fragmentation, depending on the release of torch and on "
    "cuDNN's plans. --alloc-conf expandable_segments:True may allow more.",
    Note.NO_SAFE_MULTIPLE: "No multiple of {multiple} is safe, so the recommendation is not one.",
    Note.STAND_IN: "{gpu}, capped at {cap_bytes:size}, stood in for {card}. Their kernels may differ, so the lower of "
    "prediction and probe counts.",
    Note.BLACK_BOX_STAND_IN: "{gpu}, capped at {cap_bytes:size}, stood in for {card}. Their kernels may differ.",
    Note.ONE_RANK_PROBED: "The probe ran one rank with no peers. Its kernels are real, and NCCL's share is assumed.",
    Note.EVERY_LIKELY_CARD: "The answer holds on each card that the log could be from ({cards:list}). --gpu sizes for "
    "just one.",
    Note.OTHER_PROCESSES_STAY: "Other processes keep the {size_bytes:size} that they hold in the log.",
    Note.CAP_STAYS: "The allocator is capped at {cap_bytes:size}, as in the log.",
    Note.VAGUE_ERROR: "The library fails like this when it cannot get memory, but also with a wrong install or an "
    "unsupported input.",
    Note.ALLOCATOR_RETRIES: "This is a warning: the allocator then frees its cache and tries again, so the job may "
    "have gone on.",
    Note.KILLED_BY_ANYONE: "A kill is mostly the system's answer to full RAM, but a person or a scheduler can send one "
    "too.",
    Note.WHOSE_MEMORY: "It does not say whose memory ran out.",
    Note.RUNS_COMMAND: "It is judged by running: {command}",
    Note.FLAGS_OF_OWN_MODEL: "The model in the config is taken to account for {flags:list}.",
    Note.FUSER: "{flag} is not followed: the figures are those of the eager step.",
    Note.SHARDS_BY_BLOCK: "FSDP is taken to shard block by block.",
    Note.SYNTHETIC_LOADER: "Its synthetic loader first runs the model in fp32 on 244x244 images, so it is sized "
    "for that.",
    Note.NO_SHELL_ARGUMENTS: '"$@" is taken to be empty.',
    Note.FULL_SEQUENCES: "Every sample is taken to have the full {length:,} tokens.",
    Note.BETWEEN_BATCHES: "Of many batch sizes, those far from the limit are interpolated between traced ones.",
    Note.ONE_GPU: "The file does not say how it is launched, so it is sized on one GPU.",
    Note.AS_IN_TRANSFORMERS: "torchtune's model is sized as the same model in transformers.",
    Note.SHELL_DEFAULT: "${name} is taken to have its default.",
    Reason.ONLY_SOME_STEPS: "That is for its first {steps:,} steps alone, as --steps asks.",
    Reason.NCCL_DECIDES: "It fails only by the {size_bytes:size} that is assumed for NCCL.",
    Reason.SMALLEST_IS_TIGHT: f"Even batch {{batch_size}} is inside the safety margin: {_SHORTFALL}.",
    Reason.SMALLEST_FAILS: f"Not even batch {{batch_size}} fits: {_SHORTFALL}.",
    Reason.NO_SAFE_SIZE: f"Not even {{find}} {{value:,}} is safe: {_SHORTFALL}.",
    Reason.OWN_LIMIT: composed.own_limit,
    Reason.OWN_STEP: "Its {find} must be a multiple of {step:,}.",
    Reason.PROBE_RAN_OUT: "It ran out of memory in step {step}.",
    Reason.ONLY_ON_STAND_IN: "It ran, but only on a stand-in.",
    Reason.NO_PROBE_IS_SAFE: "No batch leaves the safety margin.",
    Reason.NO_PROBE_RAN: "Not even batch 1 ran on the GPU.",
    Reason.HOST_RAN_OUT: "It was the host's memory that ran out, which `fit` does not size.",
    Reason.KERNEL_RAN_OUT: "No batch size changes what a kernel needs on the chip, so `fit` has nothing to find.",
    Reason.OTHER_BACKEND: "memplan sizes jobs for NVIDIA and AMD cards, and this is {backend}.",
    Reason.CARD_NOT_IN_LOG: "The log does not tell which card this was. Name it with --gpu.",
    Reason.SKIPPED: composed.skipped,
    Reason.NOT_ENABLED: "It is not enabled.",
    Reason.USES_NO_GPU: "It does not use the GPU.",
    Reason.NO_FP16_FLAG: "No flag is known that switches it to fp16.",
    Reason.KEPT_UNREAD: "It is kept, since memplan cannot read all of it.",
    Reason.KEPT_UNSURE: "It is left as it is, since it may well run.",
    Reason.KEPT_IN_LIST: "Take it out of its list or loop, whose others can run.",
    Reason.NO_SAFE_BATCH: "No batch is known to be safe.",
    Reason.BATCH_NOT_EDITABLE: "Its batch size is not written where memplan can change it; {batch_size} is safe.",
    Reason.SHARES_BATCH: "It shares its batch size with {entry}.",
    **dict.fromkeys((Doubt.LEAK, Note.LEAK, Reason.LEAK), composed.leak),
    **dict.fromkeys((Doubt.SIZE_LIMIT, Reason.SIZE_LIMIT), _SIZE_LIMIT),
    **dict.fromkeys((Doubt.PROBE_SIZE_LIMIT, Reason.PROBE_SIZE_LIMIT), _PROBE_SIZE_LIMIT),
    **dict.fromkeys((Doubt.UNCONFIRMED, Note.UNCONFIRMED), composed.unconfirmed),
}
