"""`Trainer`, Lightning and accelerate. Each job must end as an unbroken run does, and so must its files."""

import json
import re

import pytest
import torch

from torchward.record import events

TRAINER = """
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = make_model()
    def forward(self, x, labels):
        return {{"loss": (self.inner(x) - labels).square().mean()}}

class Rows(Dataset):
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        return {{"x": X[index] + torch.randn(4), "labels": Y[index]}}

class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in range(len(X)))

class Count(TrainerCallback):
    epochs = steps = 0
    def on_epoch_begin(self, *args, **kwargs):
        self.epochs += 1
    def on_step_end(self, *args, **kwargs):
        self.steps += 1

options = dict(per_device_train_batch_size=2, learning_rate=0.01, logging_steps=4, report_to="none", use_cpu=True)
arguments = TrainingArguments("out", dataloader_pin_memory=False, **options, **dict({}))
trainer = Trainer(Net(), arguments, train_dataset={}, eval_dataset=Rows(), callbacks=[count := Count()])
result = trainer.train()
history = [(each.get("loss"), each.get("eval_loss"), each["step"]) for each in trainer.state.log_history]
report(os.environ.get("RANK"), trainer.model, result.training_loss, history, count.epochs, count.steps)
"""
SAVING = "save_steps=5, save_total_limit=2, eval_strategy='steps', eval_steps=5, load_best_model_at_end=True"

LIGHTNING = """
import lightning as L, torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.inner, self.error, self.losses, self.epochs = make_model(), torchmetrics.MeanAbsoluteError(), [], 0
    def on_train_epoch_start(self):
        self.epochs += 1
    def training_step(self, batch, index):
        output = self.inner(batch[0])
        self.error(output, batch[1])
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log("loss", loss := (output - batch[1]).square().mean(), on_epoch=True, prog_bar=True)
        self.losses.append(loss.item())
        return loss
    def validation_step(self, batch, index):
        self.log("val", (self.inner(batch[0]) - batch[1]).square().mean(), sync_dist=True)
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

trainer = L.Trainer(accelerator="cpu", log_every_n_steps=2, **dict({}))
trainer.fit(net := Net(), DataLoader(data, 2, shuffle=True), DataLoader(data, 6))
report(trainer.global_rank, net, net.losses, net.epochs, dict(sorted(trainer.callback_metrics.items())))
"""
LOGGING = (
    "logger=CSVLogger('logs', flush_logs_every_n_steps=5), "
    "callbacks=[ModelCheckpoint(monitor='val', save_top_k=2, save_last=True), EarlyStopping('val', patience=9)]"
)

ACCELERATE = """
from accelerate import Accelerator

class Stream(IterableDataset):
    def __iter__(self):
        return ((X[index] + torch.randn(4), Y[index]) for index in range(len(X)))

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, DataLoader({}), scheduler)
history = []
for epoch in range(6):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := (model(x) - y).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    history.append(accelerator.gather(loss.detach()))
report(accelerator.process_index, model, history)
"""


def job_files(folder):
    """Leave out what never repeats: timings, and the job's own path."""
    found = {}
    for path in (each for each in folder.rglob("*") if each.is_file()):
        name, data = str(path.relative_to(folder)), path.read_bytes()
        if path.name == "trainer_state.json":
            data = json.loads(re.sub(rb'(runtime|per_second)": [^,\n]+', rb'\1": 0', data))
        elif path.suffix == ".ckpt":
            data = repr(torch.load(path, weights_only=False)).replace(str(folder), "")
        found[name] = data
    return found


def assert_resumes_exactly(script, source, preload, ranks, stops):
    job = script(source)
    job.ranks, job.preload = ranks, preload
    job.assert_resumes_exactly(*stops)
    assert job_files(job.folder) == job_files(job.root / "unbroken")


@pytest.mark.parametrize(
    ("options", "dataset", "ranks", "stops"),
    [
        pytest.param("save_strategy='no', num_train_epochs=3", "Rows()", 0, (12,), id="saving nothing"),
        pytest.param(f"{SAVING}, gradient_accumulation_steps=2, max_steps=22", "Rows()", 0, (9, 14), id="saving"),
        pytest.param("save_strategy='epoch', max_steps=30", "Stream()", 0, (15,), id="a stream"),
        pytest.param(f"{SAVING}, num_train_epochs=5, ddp_backend='gloo'", "Rows()", 2, (8,), id="two ranks"),
    ],
)
def test_trainer_resumes_exactly(script, options, dataset, ranks, stops):
    assert_resumes_exactly(script, TRAINER.format(options, dataset), ["transformers.trainer"], ranks, stops)


@pytest.mark.parametrize(
    ("options", "ranks", "stops"),
    [
        pytest.param("max_epochs=3, logger=False, enable_checkpointing=False", 0, (12,), id="saving nothing"),
        pytest.param(
            f"{LOGGING}, max_steps=12, accumulate_grad_batches=3, val_check_interval=5", 0, (10, 9), id="saving"
        ),
        pytest.param(f"{LOGGING}, max_epochs=5, devices=2, strategy='ddp'", 2, (8,), id="two ranks"),
    ],
)
def test_lightning_resumes_exactly(script, options, ranks, stops):
    assert_resumes_exactly(script, LIGHTNING.format(options), ["lightning"], ranks, stops)


@pytest.mark.parametrize(
    ("loader", "ranks", "stops"),
    [
        pytest.param("data, 4, shuffle=True", 0, (5, 7, 5), id="before, at and after the last batch"),
        pytest.param("data, 2, shuffle=True, num_workers=1", 2, (8,), id="two ranks"),
        pytest.param("Stream(), 2", 2, (8,), id="a stream that rank 0 hands out"),
    ],
)
def test_accelerate_resumes_exactly(script, loader, ranks, stops):
    assert_resumes_exactly(script, ACCELERATE.format(loader), ["accelerate"], ranks, stops)


def test_lightning_stops_cleanly_when_a_rank_gets_sigterm_twice(script):
    again = """
class Again(L.Callback):
    def on_exception(self, trainer, *args):
        if trainer.global_rank:
            signal.raise_signal(signal.SIGTERM)
trainer = """
    options = "max_epochs=5, devices=2, strategy='ddp', logger=False, callbacks=[Again()]"
    job = script(LIGHTNING.format(options).replace("\ntrainer = ", again))
    job.ranks, job.preload = 2, ["lightning"]
    launch = job.run(stop_at=2)
    assert launch.code == 0, str(launch)
    assert launch.all(events.SnapshotSaved)[-1].signal
