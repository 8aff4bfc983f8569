"""A batch and a loss for torchvision's detectors, which take lists of images with their boxes."""

from typing import Any

import torch

from memplan.errors import BadInputError
from memplan.findings import Note
from memplan.models.feeding import BuiltModel
from memplan.records.trace import Sample
from memplan.records.workload import Workload
from memplan.virtual.state import found

# The fullest images of COCO have about this many. Matching them with anchors can be the peak.
BOXES_PER_IMAGE = 100


def detection_job(model: Any, workload: Workload) -> BuiltModel:
    if workload.seq_len:
        raise BadInputError(f"{workload.name} takes no tokens: use --input-shape in place of --seq-len.")
    resizing = model.transform
    largest = resizing.fixed_size or (max(resizing.min_size), resizing.max_size)
    shape = workload.input_shape or (3, *largest)
    if len(shape) != 3:
        raise BadInputError(f"{workload.name} takes images, such as 3,800,1333, not samples of shape {shape}.")
    heads = getattr(model, "roi_heads", None)

    def make_target(device: torch.device) -> dict[str, torch.Tensor]:
        sides = torch.tensor(shape[:0:-1]) / 2
        corners = torch.linspace(0, 1, BOXES_PER_IMAGE)[:, None] * sides
        target = {"boxes": torch.cat([corners, corners + sides], 1), "labels": torch.ones(BOXES_PER_IMAGE).long()}
        target = {name: tensor.to(device) for name, tensor in target.items()}
        if heads is not None and heads.has_mask():
            target["masks"] = torch.randint(2, (BOXES_PER_IMAGE, *shape[1:]), dtype=torch.uint8, device=device)
        if heads is not None and heads.has_keypoint():
            points = heads.keypoint_predictor.out_channels
            target["keypoints"] = torch.rand(BOXES_PER_IMAGE, points, 3, device=device).add_(1)
        return target

    def make_batch(batch_size: int, device: torch.device) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
        images = [torch.rand(shape, device=device, dtype=next(model.parameters()).dtype) for _ in range(batch_size)]
        return images, [make_target(device) for _ in range(batch_size if workload.is_training else 0)]

    found(Note.BOXES(boxes=BOXES_PER_IMAGE))
    return BuiltModel(
        model,
        make_batch,
        loss=lambda detector, batch: torch.stack(list(detector(*batch).values())).sum(),
        predict=lambda detector, batch: detector(batch[0]),
        sample=Sample(shape),
    )
