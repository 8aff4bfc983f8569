"""What the job was doing when its memory ran out, by the traceback above the message."""

import re
from enum import StrEnum

from memplan.diagnosis.scanner import Message


class Stage(StrEnum):
    LOADING = "loading"
    EVALUATION = "evaluation"
    OPTIMIZER_STEP = "optimizer_step"
    LOSS = "loss"


_INNERMOST_LINES = 7
_ANYWHERE = {
    Stage.LOADING: r"\bin _?(from_pretrained|load_(state_dict|checkpoint\w*|model|weights|file|from_checkpoint)"
    r"|(default_)?restore_location|move_model_to_device|dispatch_model)\b|\bin _apply\b"
    r"|torch[/\\]serialization\.py",
    Stage.EVALUATION: r"\bin _?(run_|do_)?(evaluat(e|ion)(_loop|_step|_model)?|(eval|val|valid|validat(e|ion)|test)"
    r"(_(one_)?epoch|_step|_loop|_model)?|prediction_(step|loop)|sanity_check)\b",
}
# A framework may run the whole step inside `optimizer.step` or `compute_loss`, so only the last frames tell of these.
_INNERMOST = {
    Stage.OPTIMIZER_STEP: r"\bin (_init_group|init_state|get_state_buffer|_(multi|single)_tensor_\w+|_fused_adam\w*)\b"
    r"|exp_avg|momentum_buffer|square_avg|optimizer\.step\(\)(\n.*)?$",
    Stage.LOSS: r"cross_?entropy|nll_loss|log_softmax|kl_div|logsumexp|logits\S*\.(float|contiguous)\(|shift_logits"
    r"|entropy_from_logits|\bin \w*lmloss|modules[/\\]loss\.py",
}
# Notebooks and rich print some lines around each call, and mark the call itself.
_CONTEXT_LINE = re.compile(r"^[\s\u2502|]*\d+(\s|$)")
_OTHER_ERROR = re.compile(r"^\S*\w(Error|Exception): ")


def find_stage(message: Message) -> Stage | None:
    lines = message.traceback()
    if any(map(_OTHER_ERROR.match, lines[:-1])):  # the traceback is that of an earlier error
        return None
    calls = [line.lower() for line in lines if re.search("[A-Za-z]", line) and not _CONTEXT_LINE.match(line)]
    for signs, text in ((_ANYWHERE, "\n".join(calls)), (_INNERMOST, "\n".join(calls[-_INNERMOST_LINES:]))):
        if stage := next((stage for stage, sign in signs.items() if re.search(sign, text)), None):
            return stage
    return None
