"""An ordinary training script with no resume code at all. It prints a checksum of the weights that it ends with."""

import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(4096, 64)
labels = (inputs @ torch.randn(64, 10)).argmax(dim=1)
loader = DataLoader(TensorDataset(inputs, labels), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

for epoch in range(1, 7):
    total = 0.0
    for batch, wanted in loader:
        loss = nn.functional.cross_entropy(model(batch), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    scheduler.step()
    print(f"epoch {epoch}: loss {total / len(loader):.6f}", flush=True)

weights = nn.utils.parameters_to_vector(model.parameters()).detach().view(torch.uint8)
print(f"weights: {zlib.crc32(bytes(weights.tolist())):08x}")
