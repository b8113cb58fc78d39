"""A tiny model and a `Trainer` job for it."""

import importlib
import itertools

import pytest
import torch

from torchward.guard.activation import HOOKS

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
# transformers imports these lazily. Do it once here, not in every fork.
Trainer, Model, Tokenizer = transformers.Trainer, transformers.GPT2LMHeadModel, transformers.PreTrainedTokenizerFast


def new_model(width=32, seed=0):
    transformers.set_seed(seed)
    shape = {"vocab_size": 512, "n_positions": 8, "n_embd": width, "n_layer": 1, "n_head": 1}
    return Model(transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))


def new_tokenizer():
    return Tokenizer(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")))


def callback(**events):
    """Each value is called with the `TrainerState`."""

    def method(call):
        def on_event(self, args, state, control, **_):
            call(state)

        return on_event

    methods = {name: method(call) for name, call in events.items()}
    return type("Hook", (transformers.TrainerCallback,), methods)()


def new_trainer(out, *callbacks, trainer=Trainer, model=None, **options):
    """Three steps, each with a checkpoint."""
    options = {"max_steps": 3, "save_steps": 1, "report_to": "none", "use_cpu": True, "disable_tqdm": True} | options
    model = model or new_model()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(0, 512, (48, 8))]
    return trainer(
        model,
        transformers.TrainingArguments(str(out), **options),
        data_collator=transformers.default_data_collator,
        train_dataset=data,
        eval_dataset=data[:2],
        processing_class=new_tokenizer(),
        callbacks=list(callbacks),
    )


def train(out, *callbacks, resume=None, **options):
    """Return the final weights."""
    trainer = new_trainer(out, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.model.lm_head.weight.detach()


def warm_up(out):
    """Do the imports of a first run and of the guard, so that forks need not repeat them."""
    train(out, max_steps=1)
    train(out, max_steps=2, resume=out / "checkpoint-1")
    importlib.import_module("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
    for hook in itertools.chain(*HOOKS.values()):
        importlib.import_module(f"torchward.guard.{hook.install.rpartition('.')[0]}")
