"""An ordinary training script, which knows nothing of torchward. Usage: train.py CHECKPOINT EPOCHS"""

import os
import sys

import torch

path, epochs = sys.argv[1], int(sys.argv[2])

torch.manual_seed(0)
inputs = torch.randn(512, 64)
targets = inputs.sum(dim=1, keepdim=True).sin()
model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

done = 0
if os.path.exists(path):
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    done = checkpoint["epoch"]
    print(f"resumed after epoch {done}", flush=True)

for epoch in range(done + 1, epochs + 1):
    for batch, wanted in zip(inputs.split(64), targets.split(64), strict=True):
        loss = torch.nn.functional.mse_loss(model(batch), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}", flush=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, path)
