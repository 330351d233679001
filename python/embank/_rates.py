"""Learning rates, from an optimizer's parameter groups to the engine."""

import weakref
from typing import Any

import torch

from ._abi import ALL_TABLES, lib
from ._memory import capturing
from ._tables import Tables


class Rates:
    """One parameter group per table. Their rates are sent before each update, if they have changed."""

    def __init__(self, tables: Tables, groups: list[dict[str, Any]]) -> None:
        groups[:] = [_Group(self, index, group) for index, group in enumerate(groups)]
        self.groups = groups
        self.written = False  # a group, since the rates were last read
        self.follow(tables)

    def follow(self, tables: Tables) -> None:
        """Starts afresh, from the rates that `tables` have now."""
        self.tables = tables
        self._sent = [tables.table_state(table).lr for table in range(len(tables.names))]
        self._settled: list[dict[str, Any]] | None = None  # the groups, if their rates have been sent

    def replace(self, groups: list[dict[str, Any]]) -> None:
        self.groups, self._settled = groups, None

    def send(self) -> None:
        if not self.written and self.groups == self._settled:  # the same objects, so this reads none of them
            return
        self.written, self._settled = False, None
        names = [group.get("name") for group in self.groups]
        if names != self.tables.names:
            raise ValueError(
                f"a bank's optimizer needs one parameter group for each table, named {self.tables.names} in that "
                f"order, but has {names}"
            )
        rates = [group["lr"] for group in self.groups]
        if rates == self._sent:
            # A tensor can change in place, and a plain dict tells nobody.
            if all(type(group) is _Group and isinstance(group["lr"], float | int) for group in self.groups):
                self._settled = list(self.groups)
            return
        rates = [float(rate) for rate in rates]
        if rates.count(rates[0]) == len(rates):
            self.send_one(ALL_TABLES, rates[0])
        else:
            for table, rate in enumerate(rates):
                if rate != self._sent[table]:
                    self.send_one(table, rate)

    def send_one(self, table: int, rate: float) -> None:
        device = self.tables.device
        # Inside a graph, the store would put this rate back at every replay.
        outside = self.tables.on_gpu and capturing()
        stream = torch.cuda.Stream(device, priority=-1).cuda_stream if outside else None
        self.tables.set(lib.embank_set_lr, table, rate, stream)
        if table == ALL_TABLES:
            self._sent = [rate] * len(self._sent)
        else:
            self._sent[table] = rate

    def fetch(self) -> None:
        """Takes the engine's rates into the groups."""
        self.follow(self.tables)
        for group, rate in zip(self.groups, self._sent, strict=True):
            group["lr"] = rate


class _Group(dict[str, Any]):
    """Tells when it is written to.

    A replay runs no Python, so once there is a CUDA graph a new rate is sent as soon as it is set.
    """

    def __init__(self, rates: Rates, table: int, contents: dict[str, Any]) -> None:
        super().__init__(contents)
        self._rates, self._table = weakref.ref(rates), table

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "lr":
            self._note_write()

    def update(self, *others: Any, **values: Any) -> None:
        super().update(*others, **values)
        self._note_write()

    def __ior__(self, other: Any) -> "_Group":  # type: ignore[override, misc]
        self.update(other)
        return self

    def _note_write(self) -> None:
        rates = self._rates()
        if rates is not None:
            rates.written = True
            if rates.tables.captured:
                rates.send_one(self._table, float(self["lr"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
