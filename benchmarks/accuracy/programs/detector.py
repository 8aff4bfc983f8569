"""Fine-tunes one of torchvision's detectors, then runs it."""

import sys

import torch
import torchvision

name = sys.argv[1] if len(sys.argv) > 1 else "fasterrcnn_resnet50_fpn"
model = torchvision.models.get_model(name, weights_backbone=None, num_classes=21).cuda()
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-5, momentum=0.9)
for _ in range(3):
    images = [torch.rand(3, 480, 640).cuda() for _ in range(4)]
    corners = torch.rand(4, 8, 2) * 300
    targets = [
        {"boxes": torch.cat([corner, corner + 120], 1).cuda(), "labels": torch.randint(1, 21, (8,)).cuda()}
        for corner in corners
    ]
    loss = torch.stack(list(model(images, targets).values())).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    print([len(found["boxes"]) for found in model(images)])
