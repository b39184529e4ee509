"""Small trainings, and what in-memory AdamW makes of them."""

import torch

SHAPES = [(300, 257), (257,), (7,), (), (64, 1024), (3, 5, 11, 13)]


def parameters(dtype=torch.float32, shapes=SHAPES, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def give_gradients(params, step):
    generator = torch.Generator().manual_seed(100 + step)
    for parameter in params:
        values = torch.randn(parameter.shape, generator=generator)
        parameter.grad = torch.empty_like(parameter).copy_(values)


def train(optimizer, params, steps):
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params, step)
        optimizer.step()
    return params


class InMemory:
    """Torch's fused AdamW on the CPU; over FP32 masters where the parameters are narrower."""

    def __init__(self, params, **options):
        self.params = list(params)
        self.masters = [p.detach().to("cpu", torch.float32, copy=True) for p in self.params]
        self.optimizer = torch.optim.AdamW(self.masters, fused=True, **options)

    def step(self):
        for parameter, master in zip(self.params, self.masters, strict=True):
            master.grad = None if parameter.grad is None else parameter.grad.to(master)
        self.optimizer.step()
        with torch.no_grad():
            for parameter, master in zip(self.params, self.masters, strict=True):
                parameter.copy_(master)


def expected(dtype=torch.float32, steps=3, shapes=SHAPES, **options):
    params = parameters(dtype, shapes)
    return train(InMemory(params, **options), params, steps)


def assert_same(found, wanted):
    pairs = zip(found, wanted, strict=True)
    assert [at for at, (a, b) in enumerate(pairs) if not torch.equal(a.cpu(), b.cpu())] == []
