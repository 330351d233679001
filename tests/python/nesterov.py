"""An optimizer of a user's, with a metaclass. It has a module to itself, as the bank goes by the calling module."""

import abc

import torch


class Nesterov(torch.optim.Optimizer, abc.ABC):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        gradients = [parameter.grad for parameter in parameters]
        torch._foreach_add_(gradients, [gradient.clone() for gradient in gradients], alpha=0.9)
        torch._foreach_add_(parameters, gradients, alpha=-0.1)
