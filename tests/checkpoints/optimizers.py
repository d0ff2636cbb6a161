"""Optimizers around optimizers, as research code writes them."""

import warnings

import torch


class PassesOn:
    """Its state dict is a copy of the inner one's."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Sharpness(torch.optim.Optimizer):
    """As SAM does, it shares its groups with the inner one, and its state dict lacks that one's state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


class WithMasters(PassesOn):
    """It steps float32 copies."""

    def __init__(self, parameters):
        self.parameters = [each for each in parameters if each.requires_grad]
        self.masters = [each.detach().float().clone() for each in self.parameters]
        super().__init__(torch.optim.Adam(self.masters, lr=0.003))

    def step(self):
        for master, parameter in zip(self.masters, self.parameters, strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        self.inner.step()
        for master, parameter in zip(self.masters, self.parameters, strict=True):
            parameter.data.copy_(master)


def zero(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import uses TorchScript, which is deprecated.
        from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(*arguments, **options)
