"""Training methods that depart from the plain loop. The argument names one.

Those named `late_*` or `wrong_*` are mistakes.
"""

import copy
import sys

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

STEPS, LATE = 36, 25
torch.manual_seed(0)


def network(outputs=4):
    return nn.Sequential(nn.Linear(16, 80), nn.LayerNorm(80), nn.Dropout(0.1), nn.Linear(80, outputs))


model = network()
optimizer = torch.optim.AdamW(model.parameters())


def loss(dtype=torch.float32):
    rows = torch.randn(8, 16)
    return nn.functional.cross_entropy(model(rows.to(dtype)).float(), rows[:, :4].argmax(1))


def train(backward, optimizer=optimizer, steps=STEPS):
    for step in range(steps):
        optimizer.zero_grad()
        backward(step)
        optimizer.step()


def skips_nan():
    for step in range(STEPS + 20):
        for index in range(2):
            (loss() * (torch.nan if step % 4 == 1 and not index else 0.5)).backward()
        if clip_grad_norm_(model.parameters(), 0.1).isfinite():
            optimizer.step()
        optimizer.zero_grad()


def logs_the_norm():
    def backward(step):
        for _ in range(2):
            (loss() / 2).backward()
            clip_grad_norm_(model.parameters(), 1e9)

    train(backward)


def edits_and_clips():
    def backward(step):
        loss().backward()
        model[1].weight.grad += 0.01 * model[1].weight.detach().sign()
        clip_grad_norm_(model.parameters(), 0.1)

    train(backward)


def clips_in_its_step():
    class Clipping(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                clip_grad_norm_(parameter, 0.05)
            super().step()

    train(lambda step: loss().backward(), Clipping(model.parameters(), 0.1))


def holds_two():
    class Both(torch.optim.Optimizer):
        def __init__(self, **parts):
            super().__init__(model.parameters(), {})
            self.parts = parts

        def step(self):
            for part in self.parts.values():
                part.step()

    both = Both(first=torch.optim.SGD(model[:2].parameters()), last=torch.optim.Adam(model[2:].parameters()))
    train(lambda step: loss().backward(), both)


def lbfgs(evaluations=3):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=evaluations)

    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    for _ in range(STEPS):
        optimizer.step(closure)


def lbfgs_once():
    lbfgs(evaluations=1)
    print(model[0].weight.sum().item())


def steps_in_backward():
    optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(STEPS):
        loss().backward()


def surgery():
    def backward(step):
        gradients = []
        for _ in range(2):
            optimizer.zero_grad()
            loss().backward()
            gradients.append([parameter.grad for parameter in model.parameters()])
        for parameter, first, second in zip(model.parameters(), *gradients, strict=True):
            parameter.grad = torch.where(first * second > 0, first + second, 0)

    train(backward)


def sets_gradients():
    def backward(step):
        parameters = list(model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss(), parameters), strict=True):
            parameter.grad = gradient

    train(backward)


def master_copies():
    pairs = [(parameter, parameter.detach().clone().requires_grad_()) for parameter in model.parameters()]
    optimizer = torch.optim.AdamW([master for _, master in pairs])
    model.bfloat16()
    for _ in range(STEPS):
        loss(torch.bfloat16).backward()
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        for parameter, master in pairs:
            parameter.data.copy_(master)


def complex_weights():
    layer = nn.Linear(40, 40, dtype=torch.complex64)

    def backward(step):
        layer(torch.randn(4, 40, dtype=torch.complex64)).abs().mean().backward()
        clip_grad_norm_(layer.parameters(), 0.1)

    train(backward, torch.optim.Adam(layer.parameters()))


def two_stages():
    model[:-1].requires_grad_(False)
    train(backward := lambda step: loss().backward(), torch.optim.SGD(model[-1].parameters()), steps=4)
    model.requires_grad_(True)
    train(backward)


def lazy_layers():
    global model
    model = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(4))
    train(lambda step: loss().backward(), torch.optim.AdamW(model.parameters()))


def scripted():
    global model
    model = torch.jit.script(model)
    train(lambda step: loss().backward())


def exports():
    torch.export.export(model, (torch.randn(8, 16),))
    train(lambda step: loss().backward())


def three_tasks():
    def backward(step):
        outputs = model(rows := torch.randn(8, 16))
        for task in range(3):
            nn.functional.mse_loss(outputs[:, task], rows[:, task]).backward(retain_graph=True)

    train(backward)


def late_undivided():
    def backward(step):
        for _ in range(3):
            (loss() / (3 if step < LATE else 1)).backward(retain_graph=True)

    train(backward)


def wrong_two_optimizers():
    second = torch.optim.SGD(model[0].parameters())
    train(lambda step: (loss().backward(), second.step()))


def wrong_discarded_scale():
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(4):
        scaler.scale(value := loss())
        value.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def wrong_old_scheduler():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for stepping in (optimizer, torch.optim.AdamW(model.parameters())):
        for _ in range(6):
            train(lambda step: loss().backward(), stepping, steps=1)
            scheduler.step()


def wrong_optimizer_each_epoch():
    for _ in range(3):
        train(lambda step: loss().backward(), torch.optim.AdamW(model.parameters()), steps=4)


def two_folds():
    global model
    for _ in range(2):
        model = network()
        train(lambda step: loss().backward(), torch.optim.AdamW(model.parameters()), steps=4)
    torch.save(model.state_dict(), "last.pt")


def no_module():
    weight = torch.zeros(3, requires_grad=True)
    train(lambda step: weight.cos().sum().backward(), torch.optim.AdamW([weight]))


def idle_discriminator():
    critic = nn.Linear(4, 1)
    waiting = torch.optim.Adam(critic.parameters())
    train(lambda step: (loss() + 0 * critic(model(torch.randn(8, 16))).mean()).backward())
    assert not waiting.state


def resets_its_state():
    def backward(step):
        if step == 17:
            optimizer.state.clear()
        loss().backward()

    train(backward)


def _distribute():
    global model
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(torch.distributed.get_rank())


def shards_its_state():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    _distribute()
    train(lambda step: loss().backward(), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))


def probes_on_one_rank():
    def backward(step):
        if step == 5 and torch.distributed.get_rank() == 0:
            probe = nn.Linear(4, 4)
            probe(torch.ones(4)).sum().backward()
            torch.optim.SGD(probe.parameters()).step()
        loss().backward()

    _distribute()
    train(backward)


def _scheduled(factor):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(STEPS):
        loss().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def pauses():
    _scheduled(lambda step: 0 if 10 < step < LATE else 1)


def late_zero_rate():
    _scheduled(lambda step: max(1 - step / LATE, 0))


def late_negative_rate():
    _scheduled(lambda step: 1 - step / LATE)


def late_overflow(fused=False):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
    for step in range(STEPS + 10):
        scaler.scale(loss() * (torch.inf if step > LATE else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def late_fused_overflow():
    late_overflow(fused=True)


def late_lost_state():
    def backward(step):
        if step > LATE:
            optimizer.state.clear()
        loss().backward()

    train(backward)


def late_second_step():
    def backward(step):
        loss().backward()
        if step > LATE:
            optimizer.step()

    train(backward)


def late_copy():
    def backward(step):
        global model
        if step == LATE:
            model = copy.deepcopy(model)
        loss().backward()

    train(backward)


globals()[sys.argv[1]]()
