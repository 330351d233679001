"""A bank's tables: an engine, with its tables and features by name."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._abi import ALL_TABLES, check, lib
from ._comm import make_comm
from ._document import Config
from ._dtypes import FLOATS_BY_NAME
from ._engine import Engine
from ._keyed_values import optimizer_values
from ._keys import KeyedTable
from ._layout import Layout
from ._private import version_of
from ._ranks import Ranks
from ._shards import ShardedValue
from ._views import Origin, TableView
from .reports import CacheStats, Piece

_SHARDINGS = ("auto", "table", "row", "column", "replicated")
_STATE_PARTS: dict[str, dict[str, int]] = {
    "sgd": {},
    "adagrad": {"sum": _abi.SECOND_MOMENT},
    "ftrl": {"linear": _abi.FIRST_MOMENT, "sum": _abi.SECOND_MOMENT},
    "adam": {"exp_avg": _abi.FIRST_MOMENT, "exp_avg_sq": _abi.SECOND_MOMENT},
}


class Tables(Engine):
    """Unlike a bare engine, this can be copied and pickled."""

    def __init__(self, config: Config, device: torch.device, ranks: Ranks | None = None) -> None:
        world_size = 1 if ranks is None else ranks.size
        asked = config.get("optimizer", {})
        comm = None if ranks is None else make_comm(ranks)
        super().__init__(config | {"optimizer": {"gradient_scale": 1 / world_size, **asked}}, device, comm)
        # The configuration has a scale just if the user gave one, so that it suits any number of ranks.
        rule = self.config.setdefault("optimizer", {})
        scale = rule.pop("gradient_scale", 1)
        if "gradient_scale" in asked:
            rule["gradient_scale"] = scale
        self.ranks, self.sharded = ranks, world_size > 1
        self.layout = Layout(self.config)
        self.output_dtype = FLOATS_BY_NAME[self.config.get("output_dtype", "f32")]
        self.names = list(self.layout.table_index)
        self.exact: bool = rule.get("exact", True)
        self.clamps_gradients = "max_gradient" in rule
        self.keyed = frozenset(index for index, table in enumerate(self.config["tables"]) if "keys" in table)
        self.rows: int = _abi.MAX_COUNT if self.keyed else sum(table["rows"] for table in self.config["tables"])
        self.frozen = {index for index, table in enumerate(self.config["tables"]) if table.get("frozen")}
        self.renormalized = {index for index, table in enumerate(self.config["tables"]) if "max_norm" in table}
        self.wants_gradients: Callable[[], bool] = lambda: True  # the anchor's requires_grad
        self.replicas_written = self.state_loaded = False  # since the ranks last compared their tables
        self._chosen = self.chosen_config()["tables"]
        self._write_counters: dict[int, Tensor] = {}

    def index(self, name: str) -> int:
        if name not in self.layout.table_index:
            raise KeyError(f"the bank has no table {name!r}")
        return self.layout.table_index[name]

    def rule(self, table: int) -> Config:
        """The configuration of the optimizer that trains this table."""
        rule: Config = self.config["tables"][table].get("optimizer", self.config["optimizer"])
        return rule

    def trains(self, table: int) -> bool:
        return table not in self.frozen and self.wants_gradients()

    def set(self, setter: Any, table: int, value: float, stream: int | None = None) -> None:
        """Calls embank_set_lr, embank_set_frozen or embank_set_steps."""
        with self.lock:
            check(setter(self.handle, table, value, self.current_stream() if stream is None else stream))

    def freeze(self, table: int, frozen: bool) -> None:
        chosen = frozenset(range(len(self.names)) if table == ALL_TABLES else [table])
        self.set(lib.embank_set_frozen, table, frozen)
        self.frozen = self.frozen | chosen if frozen else self.frozen - chosen

    def set_seed(self, seed: int) -> None:
        with self.lock:
            check(lib.embank_set_seed(self.handle, seed))
        self.config["seed"] = seed

    def reset(self) -> None:
        """Gives every table its initial rows and state."""
        with self.lock:
            check(lib.embank_reset(self.handle))
        self.note_change(range(len(self.names)))
        self.zero_padding_rows()

    def zero_padding_rows(self) -> None:
        """A row that is padding to all of its table's features never trains, and reads as zeros in nn.Embedding."""
        paddings: dict[int, list[int | None]] = {}
        for feature, table in zip(self.config["features"], self.table_of, strict=True):
            row, rows = feature.get("padding_idx"), self.config["tables"][table]["rows"]
            if table not in self.keyed:  # whose padding reads zeros without a row
                paddings.setdefault(table, []).append(None if row is None else int(row) % rows)
        for table, (row, *others) in paddings.items():
            held = self.piece(table).rows
            if row is not None and others.count(row) == len(others) and held.start <= row < held.stop:
                self.weight(table)[row - held.start] = 0

    def follow_checkpoint(self) -> None:
        """Copies are made from the configuration, and must round with the seed that the engine has loaded."""
        self.config["seed"] = self.chosen_config().get("seed", 0)
        self.frozen = {table for table in range(len(self.names)) if self.table_state(table).frozen}

    def piece(self, table: int) -> Piece:
        piece, chosen = _abi.Piece.of(), self._chosen[table]
        with self.lock:
            check(lib.embank_table_piece(self.handle, table, piece))
        return Piece(
            slice(piece.first_row, piece.first_row + piece.rows),
            slice(piece.first_column, piece.first_column + piece.columns),
            _SHARDINGS[piece.sharding],
            chosen.get("placement", "device"),
            chosen.get("cache_rows", 0),
        )

    def cache_stats(self, table: int) -> CacheStats:
        stats = _abi.CacheStats.of()
        with self.lock:
            check(lib.embank_get_cache_stats(self.handle, table, stats))
        return CacheStats(*[getattr(stats, name) for name in CacheStats._fields])

    def flush(self) -> None:
        with self.lock:
            check(lib.embank_flush(self.handle))

    def _in_host_memory(self, table: int) -> bool:
        return self._chosen[table].get("placement") in ("host", "cached")

    def bring_home(self, table: int) -> None:
        """Makes the memory that the table's views show hold its current rows, and no cache any other."""
        if self._in_host_memory(table):
            self.flush()

    def _write_counter(self, table: int) -> Tensor:
        """An empty tensor whose count of writes the table's views share. Autograd checks it in a backward."""
        if table not in self._write_counters:
            with torch.inference_mode(False):
                self._write_counters[table] = torch.empty(0, device="cpu")
        return self._write_counters[table]

    def versions(self, tables: Iterable[int]) -> list[int]:
        return [version_of(self._write_counter(table)) for table in tables]

    def note_change(self, tables: "frozenset[int] | range") -> None:
        """Tells autograd that the library has written to these tables."""
        if self._write_counters:
            counters = [counter for table, counter in list(self._write_counters.items()) if table in tables]
            torch.autograd.graph.increment_version(counters)

    def note_exposure(self, table: int) -> None:
        """The caller may write to the table's memory."""
        self.replicas_written |= self.sharded and self.piece(table).sharding == "replicated"

    def note_write(self, table: int) -> None:
        torch.autograd.graph.increment_version(self._write_counter(table))
        self.note_exposure(table)

    def _part(self, table: int, part: int) -> Tensor:
        with torch.inference_mode(False):
            rows = self._write_counter(table).detach()
            rows.data = self.view(table, part, host=self._in_host_memory(table))
            is_rowwise = part == _abi.SECOND_MOMENT and self.rule(table).get("kind", "").startswith("rowwise_")
            return rows.flatten() if is_rowwise else rows

    def _state_parts(self, table: int) -> dict[str, int]:
        return _STATE_PARTS[self.rule(table).get("kind", "sgd").removeprefix("rowwise_")]

    def part_views(self, table: int) -> dict[str, Tensor]:
        """The weights and the optimizer's state as plain tensors, which must not reach the user."""
        parts = {"weight": _abi.WEIGHTS, **self._state_parts(table)}
        return {name: self._part(table, part) for name, part in parts.items()}

    def _view(self, table: int, name: str, part: int) -> Tensor:
        """Of a keyed table it shows a copy, and refuses writes."""
        with torch.inference_mode(False):
            rows = KeyedTable(self, table).part(name) if table in self.keyed else self._part(table, part)
            return TableView.of(rows, Origin(self, table), attached=part == _abi.WEIGHTS)

    def weight(self, table: int) -> Tensor:
        return self._view(table, "weight", _abi.WEIGHTS)

    def state(self, table: int) -> dict[str, Tensor]:
        return {name: self._view(table, name, part) for name, part in self._state_parts(table).items()}

    def parts(self, table: int) -> dict[str, Tensor]:
        """Detached views of the weights and of the optimizer's state. A keyed table gives copies."""
        return {"weight": self.weight(table).detach(), **self.state(table)}

    def saved_parts(self, table: int) -> dict[str, Tensor]:
        """The parts as the values of a state_dict."""
        parts = self.parts(table)
        if self.ranks is None or not self.sharded:
            for view in parts.values():
                view.is_saved_value = True  # type: ignore[attr-defined]
            return parts
        whole, piece = self.config["tables"][table], self.piece(table)
        shape, corner = (whole["rows"], whole["dim"]), (piece.rows.start, piece.columns.start)
        return {
            name: ShardedValue(view, shape[: view.ndim], corner[: view.ndim], self.ranks)
            for name, view in parts.items()
        }

    def saved_state(self, table: int) -> dict[str, Tensor]:
        """The values of the optimizer's state_dict."""
        if table in self.keyed:
            return optimizer_values(KeyedTable(self, table))
        return {name: part for name, part in self.saved_parts(table).items() if name != "weight"}

    def contents(self) -> list[dict[str, Any]]:
        """Everything that training changes, with the tensors as views."""
        if self.sharded:
            raise TypeError("a sharded bank cannot be copied, pickled, moved or converted: use save() and load()")
        self.check()
        contents = []
        for table in range(len(self.names)):
            state = self.table_state(table)
            keyed = KeyedTable(self, table).key_state() if table in self.keyed else {}
            contents.append(
                {**self.parts(table), **keyed, "lr": state.lr, "frozen": state.frozen, "steps": state.steps}
            )
        return contents

    def __reduce__(self) -> tuple[Any, ...]:
        # The device goes as a tensor so that torch.load's map_location applies to it.
        return restored, (self.config, torch.empty(0, device=self.device), self.contents())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tables":
        return restored(copy.deepcopy(self.config), torch.empty(0, device=self.device), self.contents())


def restored(config: Config, on_device: Tensor, contents: list[dict[str, Any]]) -> Tables:
    """New tables that hold `contents`. Pickles name this function."""
    tables = Tables(config, on_device.device)
    for table, saved in enumerate(contents):
        if table in tables.keyed:
            KeyedTable(tables, table).replace({name: value for name, value in saved.items() if torch.is_tensor(value)})
        else:
            for name, view in tables.parts(table).items():
                view.copy_(saved[name])
        tables.set(lib.embank_set_lr, table, saved["lr"])
        tables.set(lib.embank_set_steps, table, saved["steps"])
        tables.freeze(table, saved["frozen"])
    return tables


def to_copy_into(value: Tensor, saved: Any) -> Tensor | None:
    """What a state_dict's `value` takes from `saved`. None if the shapes do not fit."""
    saved = torch.as_tensor(saved).detach()
    if isinstance(value, ShardedValue):
        return value.piece_of(saved)
    return saved if saved.shape == value.shape else None
