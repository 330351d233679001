"""The torch.optim face of a bank."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._abi import lib
from ._combinable import Combinable
from ._keys import KeyedTable
from ._private import UnscalingOptimizer, with_load_hooks, with_state_dict_hooks
from ._scaler import SCALER_ON_FUSED_BANK
from ._shards import made_whole
from ._signals import signals_deferred
from ._tables import to_copy_into
from ._trainer import Trainer
from .errors import EmbankError


class BankOptimizer(Combinable, UnscalingOptimizer):
    """`bank.optimizer`: one parameter group per table, each with the table's `name` and `lr`."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.rates.groups[:1], {"lr": trainer.rates.groups[0]["lr"]})
        self.param_groups = trainer.rates.groups
        self._trainer = trainer
        self.save_param_groups(False)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "state": {}, "_trainer": self._trainer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.save_param_groups(False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "param_groups" and hasattr(self, "_trainer"):
            self._trainer.rates.groups = value

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_trainer"):
            raise ValueError("a bank's optimizer updates its tables alone: give other parameters their own optimizer")
        super().add_param_group(param_group)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients that have added up. A fused bank has none: backward() has applied them."""
        found_inf = getattr(self, "found_inf", None)
        if self._trainer.fused and found_inf is not None:
            del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
            raise EmbankError(SCALER_ON_FUSED_BANK)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._trainer.step(getattr(self, "grad_scale", None), found_inf)
        return loss

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._trainer.pending.check_clearing()
        self._trainer.clear_gradient(set_to_none)

    @with_state_dict_hooks
    def state_dict(self) -> dict[str, Any]:
        """By table name, the step count and views of the state; and the seed, from which rounding draws."""
        tables = self._trainer.tables
        tables.check()
        state = {
            name: {"step": torch.tensor(tables.table_state(index).steps, device="cpu"), **tables.saved_state(index)}
            for index, name in enumerate(tables.names)
        }
        groups = [{**group, "params": [group["name"]]} for group in self.param_groups]
        return {"state": state, "param_groups": groups, "seed": int(tables.config.get("seed", 0))}

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of `state_dict()` with the state of whole tables, on the CPU. All ranks must call this."""
        state: dict[str, Any] = made_whole(self.state_dict())
        return state

    @with_load_hooks
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads in place, after checking every table."""
        tables = self._trainer.tables
        state, groups = state_dict["state"], {group.get("name"): group for group in state_dict["param_groups"]}
        if set(state) != set(tables.names) or set(groups) != set(tables.names):
            raise ValueError(f"the state is of the tables {list(state)}, but the bank has {tables.names}")
        copies: list[tuple[Tensor, Any]] = []
        for index, name in enumerate(tables.names):
            self._trainer.rates.check_options(index, groups[name])
            if index in tables.keyed:
                _check_keyed_state(KeyedTable(tables, index), state[name])
                continue
            parts, saved = tables.saved_state(index), state[name]
            fitting = [(part, to_copy_into(part, saved[key])) for key, part in parts.items() if key in saved]
            if set(saved) != {"step", *parts} or any(source is None for _, source in fitting):
                expected = {"step": (), **_shapes(parts)}
                raise ValueError(f"table {name!r}: the saved state is {_shapes(saved)}, but must be {expected}")
            copies += fitting
        with signals_deferred():
            self._trainer.has_pending_gradient()  # which discards one that has been cleared
            for index in tables.keyed:
                saved = {key: value for key, value in state[tables.names[index]].items() if key != "step"}
                if saved:
                    KeyedTable(tables, index).load_optimizer_state(saved)
            for part, source in copies:
                part.copy_(source)
            for index, name in enumerate(tables.names):
                tables.set(lib.embank_set_steps, index, int(state[name]["step"]))
                settings = {key: value for key, value in groups[name].items() if key != "params"}
                self.param_groups[index].update(copy.deepcopy(settings))  # a scheduler writes into a tensor rate
            if "seed" in state_dict:
                tables.set_seed(int(state_dict["seed"]))
            tables.state_loaded = True


def _check_keyed_state(table: KeyedTable, saved: dict[str, Tensor]) -> None:
    parts = table.state_names()
    expected = {"step", *parts, *(["keys"] if parts else [])}
    if set(saved) != expected:
        raise ValueError(f"table {table.name!r}: the saved state has {sorted(saved)}, but must have {sorted(expected)}")
    if parts and (misfit := table.misfit(saved)):
        raise ValueError(misfit)


def _shapes(parts: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(torch.as_tensor(part).shape) for name, part in parts.items()}
