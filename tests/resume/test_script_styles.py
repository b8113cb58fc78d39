"""Each script is stopped twice and resumed, and must end bit for bit as an unbroken run does."""

import pytest

from torchward.record import events

LOADER_LOOP = """
loader = DataLoader({})
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
history = []
for epoch in range(5):
    total = 0.0
    for x, y in loader:
        total += step(model, optimizer, x, y)
    scheduler.step()
    history.append(total)
report(model, optimizer, history)
"""
AUGMENTED = """
class Augmented(Dataset):
    rng = None
    def __init__(self):
        self.rng = np.random.default_rng(1)
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        return X[index] + torch.randn(4) + random.random() + np.random.rand() + self.rng.random(), Y[index]
"""
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):
        buffer = []
        for index in range(len(X)):
            buffer.append(index)
            if len(buffer) > 3:
                chosen = buffer.pop(random.randrange(len(buffer)))
                yield X[chosen] + torch.randn(4), Y[chosen]
"""

STYLES = {
    "epochs over a loader": LOADER_LOOP.format("data, 4, shuffle=True"),
    "a loader with its own generator": LOADER_LOOP.format("data, 4, True, generator=torch.Generator().manual_seed(1)"),
    "weighted sampling": LOADER_LOOP.format(
        "data, 4, sampler=torch.utils.data.WeightedRandomSampler(X[:, 0].abs(), 24)"
    ),
    "augmentation without workers": AUGMENTED + LOADER_LOOP.format("Augmented(), 4, shuffle=True"),
    "augmentation in workers": AUGMENTED + LOADER_LOOP.format("Augmented(), 3, shuffle=True, num_workers=2"),
    "persistent workers": AUGMENTED
    + LOADER_LOOP.format("Augmented(), 3, True, num_workers=2, persistent_workers=True"),
    "a dataset with state in its workers": """
class Counting(Dataset):
    calls, rng = 0, None
    def __len__(self):
        return 24
    def __getitem__(self, index):
        self.calls, self.rng = self.calls + 1, self.rng or np.random.default_rng(index)
        return X[index] + self.rng.random() + self.calls // 50, Y[index]
"""
    + LOADER_LOOP.format("Counting(), 4, num_workers=1, persistent_workers=True"),
    "an iterable dataset": STREAM + LOADER_LOOP.format("Stream(), 3"),
    "an iterable dataset in persistent workers": STREAM
    + LOADER_LOOP.format("Stream(), 7, num_workers=2, persistent_workers=True"),
    "a sampler that shuffles in place": """
class Batches:
    def __init__(self):
        self.order, self.epoch = list(range(24)), 0
    def __iter__(self):
        self.epoch += 1
        random.shuffle(self.order)
        for start in range(0, 24, 4):
            yield self.order[start : start + 4][: 3 + self.epoch % 2]
"""
    + LOADER_LOOP.format("data, batch_sampler=Batches()"),
    "while True with a prefetched batch and accumulation": """
        def get_batch():
            index = torch.randint(24, (4,))
            return X[index], Y[index]
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        x, y = get_batch()
        iteration = 0
        while True:
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (1 + iteration)
            for micro_step in range(5):
                loss = (model(x) - y).square().mean()
                x, y = get_batch()
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            iteration += 1
            if iteration > 5:
                break
        report(model, optimizer, scaler.get_scale())
    """,
    "a counter at the top of a while loop": """
        done = 0
        while done < 5:
            done += 1
            for micro_step in range(4):
                model(X[done : done + 4]).sum().backward()
            optimizer.step()
        else:
            done = -1
        report(model, done)
    """,
    "tqdm, enumerate and zip": """
        from tqdm import tqdm, trange
        one, other = DataLoader(data, 4, shuffle=True), DataLoader(data, 8, shuffle=True)
        seen = []
        for epoch in trange(5):
            for index, ((x, y), (z, _)) in enumerate(tqdm(zip(one, itertools.cycle(other)))):
                seen.append((epoch, index, step(model, optimizer, x + z.mean(), y)))
        report(model, seen)
    """,
    "an endless generator": """
        def forever(loader):
            while True:
                for batch in loader:
                    yield batch
        batches = forever(DataLoader(data, 4, shuffle=True))
        for iteration in range(30):
            step(model, optimizer, *next(batches))
        report(model)
    """,
    "a loop over an endless generator with yield from": """
        def forever(loader):
            for epoch in itertools.count():
                yield from loader
        for iteration, (x, y) in enumerate(forever(DataLoader(data, 4, shuffle=True, num_workers=1))):
            step(model, optimizer, x, y)
            if iteration == 30:
                break
        report(model)
    """,
    "an iterator that is renewed": """
        loader = DataLoader(data, 4, shuffle=True)
        batches, cached = iter(loader), itertools.cycle(DataLoader(data, 6, shuffle=True))
        for iteration in range(30):
            try:
                x, y = next(batches)
            except StopIteration:
                batches = iter(loader)
                x, y = next(batches)
            step(model, optimizer, x + next(cached)[0].mean(), y)
        report(model)
    """,
    "hand-made epochs": """
        def batches(order):
            np.random.shuffle(order)
            for start in range(0, len(order), 4):
                yield X[order[start : start + 4]], Y[order[start : start + 4]]
        order = np.arange(24)
        for epoch in range(3):
            for x, y in batches(order):
                step(model, optimizer, x, y)
            for index in torch.randperm(24).split(5):
                step(model, optimizer, X[index], Y[index])
        report(model, order)
    """,
    "batches that are views of the data": """
        for epoch in range(5):
            for start in range(0, 24, 4):
                x, y = X[start : start + 4], Y[start : start + 4]
                step(model, optimizer, x, y)
        report(model, X)
    """,
    "two models and an EMA": """
        critic = make_model()
        critic_optimizer = torch.optim.RMSprop(critic.parameters())
        ema = torch.optim.swa_utils.AveragedModel(model)
        shadow = {name: each.detach().clone() for name, each in model.named_parameters()}
        for epoch in range(3):
            for x, y in DataLoader(data, 4, shuffle=True):
                step(critic, critic_optimizer, x, model(x).detach())
                step(model, optimizer, x, y + critic(x))
                ema.update_parameters(model)
                for name, each in model.named_parameters():
                    shadow[name] = 0.9 * shadow[name] + 0.1 * each.data
        report(model, critic, ema, shadow)
    """,
    "no optimizer": """
        weight = torch.zeros(4, 1, requires_grad=True)
        for iteration in range(30):
            model.zero_grad()
            ((model(X) + X @ weight - Y) ** 2).mean().backward()
            for each in model.parameters():
                each.data.add_(each.grad, alpha=-0.1)
            weight = (weight - 0.1 * weight.grad).detach().requires_grad_()
        report(model, weight)
    """,
    "autograd.grad and backward": """
        for iteration in range(30):
            x = X.clone().requires_grad_()
            for attack in range(2):
                x = (x + 0.1 * torch.autograd.grad(model(x).sum(), x)[0].sign()).detach().requires_grad_()
            step(model, optimizer, x, Y)
        report(model)
    """,
    "cross-validation": """
        def fit(indices):
            net = make_model()
            sgd = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
            schedule = torch.optim.lr_scheduler.LambdaLR(sgd, lambda epoch: 0.5**epoch)
            best = None
            for epoch in range(2):
                for x, y in DataLoader(torch.utils.data.Subset(data, indices), 4, shuffle=True):
                    loss = step(net, sgd, x, y)
                schedule.step()
                best = copy.deepcopy(net)
            return loss, best
        scores = {}
        for fold, indices in enumerate(np.random.permutation(24).reshape(3, 8).repeat(2, axis=1)):
            scores[fold] = fit(indices.tolist())
        report(scores)
    """,
    "two phases": """
        def train(net, optimizer, targets, epochs):
            for epoch in range(epochs):
                for x, y in DataLoader(TensorDataset(X, targets), 4, shuffle=True):
                    loss = step(net, optimizer, x, y)
                if loss < best["loss"]:
                    best.update(loss=loss, state=copy.deepcopy(net.state_dict()))
            return epoch + 1
        best = {"loss": float("inf"), "state": None}
        done = train(model, optimizer, Y, 2)
        model.load_state_dict(best["state"])
        model[0].requires_grad_(False)
        targets, student = model(X).detach(), make_model()
        done += train(student, torch.optim.AdamW(student.parameters()), targets, done + 1)
        report(model, student, best, done)
    """,
    "results that are added up": """
        def fit():
            for iteration in range(6):
                loss = step(model, optimizer, X, Y)
            return model(X).sum().item()
        total = fit()
        total += fit()
        for iteration in range(20):
            step(model, optimizer, X, Y)
        report(model, total)
    """,
    "folds in a comprehension": """
        def fit(seed):
            net = make_model()
            sgd = torch.optim.SGD(net.parameters(), 0.1)
            for iteration in range(6):
                step(net, sgd, X, Y)
            return net(X).sum().item()
        report([fit(seed) for seed in range(8)])
    """,
    "reinforcement learning": """
        Transition = collections.namedtuple("Transition", "state reward")
        class Environment:
            def __init__(self):
                self.rng = np.random.RandomState(3)
            def reset(self):
                self.state, self.age = self.rng.randn(4).astype("float32"), 0
            def act(self, action):
                self.state, self.age = self.state + np.float32(action), self.age + 1
                return np.float32(self.state.sum()), self.rng.rand() < 0.2
        env, buffer, target = Environment(), collections.deque(maxlen=12), copy.deepcopy(model).eval()
        rewards = np.zeros(100)
        frames = 0
        for episode in range(12):
            env.reset()
            done = False
            while not done:
                reward, done = env.act(random.random())
                buffer.append(Transition(env.state, reward))
                rewards[episode] += reward
                frames += 1
                if len(buffer) > 6:
                    batch = random.sample(buffer, 4)
                    x = torch.tensor(np.stack([each.state for each in batch]))
                    step(model, optimizer, x, target(x).detach() + float(batch[0].reward))
            if episode % 3 == 2:
                target.load_state_dict(model.state_dict())
        report(model, target, rewards, frames)
    """,
    "a script that loads its own checkpoint": """
        first = 0
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt")
            model.load_state_dict(saved["model"])
            first = saved["epoch"] + 1
        for epoch in range(first, 6):
            for x, y in DataLoader(data, 4, shuffle=True):
                step(model, optimizer, x, y)
            torch.save({"model": model.state_dict(), "epoch": epoch}, "last.pt")
        report(model, optimizer)
    """,
    "torch.compile": """
        compiled = torch.compile(model, backend="eager")
        for iteration in range(30):
            step(compiled, optimizer, X + torch.randn(24, 4), Y)
        report(model)
    """,
    "TorchScript": """
        scripted = torch.jit.script(make_model())
        sgd = torch.optim.SGD(scripted.parameters(), 0.1)
        for iteration in range(30):
            step(scripted, sgd, X, Y)
        report(scripted)
    """,
    "lines of a file": """
        with open("corpus.txt", "w") as file:
            file.write("".join(f"{number}\\n" for number in range(40)))
        scales = open("corpus.txt")
        for line in open("corpus.txt"):
            step(model, optimizer, X * int(line), Y + int(scales.readline()))
        report(model)
    """,
}


@pytest.mark.parametrize("style", STYLES)
def test_a_script_resumes_exactly(script, style):
    script(STYLES[style]).assert_resumes_exactly(8, 14 if "comprehension" in style or "added" in style else 9)


def test_a_stream_resumes_before_each_persistent_worker_has_given_a_batch(script):
    script(STYLES["an iterable dataset in persistent workers"]).assert_resumes_exactly(13)


def test_a_loop_inside_a_class_in_another_module(script):
    engine = """
        import torch
        calls = 0
        class Trainer:
            total_steps = 0
            def __init__(self, model, optimizer, loader):
                self.model, self.optimizer, self.loader, self.losses = model, optimizer, loader, []
            def fit(self, epochs):
                for self.epoch in range(epochs):
                    self._one_epoch()
            def _one_epoch(self):
                global calls
                calls += 1
                for x, y in self.loader:
                    self._one_batch(x, y)
            def _one_batch(self, x, y):
                import meters
                self.optimizer.zero_grad()
                loss = (self.model(x) - y).abs().mean()
                loss.backward()
                self.optimizer.step()
                self.losses.append(loss.detach())
                meters.seen.add(loss.item())
                Trainer.total_steps += 1
    """
    main = """
        import engine
        trainer = engine.Trainer(model, optimizer, DataLoader(data, 4, shuffle=True))
        trainer.fit(5)
        report(model, trainer.losses, engine.calls, trainer.total_steps, sorted(sys.modules["meters"].seen))
    """
    script(main, engine=engine, meters="seen = set()").assert_resumes_exactly(8, 9)


def test_a_job_that_trains_inside_a_generator_is_told_that_a_resume_repeats_the_training(script):
    source = """
        def losses():
            for _ in range(20):
                yield step(model, optimizer, X, Y)
        for loss in losses():
            last = torch.tensor(loss)
        report(model, last)
    """
    assert "repeat all of its backward passes" in script(source).run().one(events.Notice).text
