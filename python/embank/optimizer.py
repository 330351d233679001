"""The torch.optim face of a bank."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ._abi import lib
from ._scaler import SCALER_ON_FUSED_BANK
from ._trainer import Trainer
from ._uncompiled import uncompiled


class BankOptimizer(torch.optim.Optimizer):
    """`bank.optimizer`: one parameter group per table, each with the table's `name` and `lr`."""

    _step_supports_amp_scaling = True  # a GradScaler sets `grad_scale` and `found_inf`, and does not wait for the GPU

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.rates.groups[:1], {"lr": trainer.rates.groups[0]["lr"]})
        self.param_groups = trainer.rates.groups
        self._trainer = trainer

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": self._trainer}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "param_groups" and hasattr(self, "_trainer"):
            self._trainer.rates.replace(value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_trainer"):
            raise ValueError("a bank's optimizer updates its tables alone: give other parameters their own optimizer")
        super().add_param_group(param_group)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients that have added up. A fused bank has none: backward() has applied them."""
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or profiler._is_profiler_enabled:
            return self._observed_step() if closure is None else self._observed_step(closure)
        return self._step(closure)

    # PyTorch would wrap every step for its hooks and its profiler, which takes longer than the step itself.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        found_inf = getattr(self, "found_inf", None)
        if self._trainer.fused and found_inf is not None:  # from a scaler whose scale() was not watched
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            raise RuntimeError(SCALER_ON_FUSED_BANK)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._trainer.fused:
            self._trainer.step(getattr(self, "grad_scale", None), found_inf)
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._trainer.discard()
        if set_to_none:
            self._trainer.anchor.grad = None
        else:
            super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """By table name, the step count and views of the state."""
        tables = self._trainer.tables
        state = {
            name: {"step": torch.tensor(tables.table_state(index).steps, device="cpu"), **tables.state(index)}
            for index, name in enumerate(tables.names)
        }
        return {"state": state, "param_groups": [{**group, "params": [group["name"]]} for group in self.param_groups]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads in place, after checking every table."""
        tables = self._trainer.tables
        state, groups = state_dict["state"], {group.get("name"): group for group in state_dict["param_groups"]}
        if set(state) != set(tables.names) or set(groups) != set(tables.names):
            raise ValueError(f"the state is of the tables {list(state)}, but the bank has {tables.names}")
        views = [tables.state(index) for index in range(len(tables.names))]
        for name, parts in zip(tables.names, views, strict=True):
            expected = {"step": (), **_shapes(parts)}
            if _shapes(state[name]) != expected:
                raise ValueError(f"table {name!r}: the saved state is {_shapes(state[name])}, but must be {expected}")
        for index, name in enumerate(tables.names):
            tables.set(lib.embank_set_steps, index, int(state[name]["step"]))
            for part, view in views[index].items():
                view.copy_(state[name][part])
            for key, value in groups[name].items():
                if key != "params":
                    self.param_groups[index][key] = copy.deepcopy(value)  # a scheduler writes into a tensor rate


def _shapes(parts: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(torch.as_tensor(part).shape) for name, part in parts.items()}
