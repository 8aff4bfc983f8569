"""accelerate, with gradient accumulation and clipping, on a BERT classifier with padded batches."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
lengths = torch.randint(64, 256, (384, 1))
data = TensorDataset(torch.randint(5, 9000, (384, 256)), (torch.arange(256) < lengths).long(), torch.randint(2, (384,)))
model = BertForSequenceClassification(BertConfig(num_hidden_layers=6))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 32, shuffle=True))

for _ in range(3):
    model.train()
    for tokens, mask, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=tokens, attention_mask=mask, labels=labels).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    right = 0
    for tokens, mask, labels in loader:
        with torch.no_grad():
            predictions = model(input_ids=tokens, attention_mask=mask).logits.argmax(-1)
        right += accelerator.gather_for_metrics(predictions == labels).sum().item()
    print(right)
