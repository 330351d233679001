"""EmbeddingBank: all of a model's tables as one module."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor

from . import _adoption, _batches, _checkpoint, _document, _export, _state
from ._abi import ALL_TABLES
from ._bank_ops import lookup
from ._batches import PerFeature, PreparedBatch
from ._dtypes import FLOATS_BY_NAME
from ._flight import Batch, Flight
from ._jagged import KeyedJagged
from ._keys import Ids, KeyedTable, refuse_keyed
from ._memory import resolve_device
from ._private import as_plain_tensors
from ._ranks import Ranks
from ._request import assemble
from ._shards import made_whole
from ._signals import signals_deferred
from ._tables import Tables, restored
from ._trainer import Trainer
from .config import SGD, Feature, Table, UpdateRule
from .errors import EmbankError
from .optimizer import BankOptimizer
from .reports import BatchReport, CacheStats, KeyStats, Piece

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Device = torch.device | str | int | None
Bank = TypeVar("Bank", bound="EmbeddingBank")


class EmbeddingBank(torch.nn.Module):
    """Many tables behind one lookup, with their optimizer.

    With `fused=True` the tables are updated at the end of each backward(). With `fused=False` their gradients add up
    until `bank.optimizer.step()`. The tables are not parameters: the one parameter, `anchor`, stands for them in
    autograd, and its gradient is the norm of theirs.
    """

    optimizer: BankOptimizer

    def __init__(
        self,
        tables: Iterable[Table],
        features: Iterable[Feature] | None = None,
        *,
        optimizer: UpdateRule | None = None,
        device: Device = None,
        fused: bool = True,
        seed: int | None = None,
        output_dtype: torch.dtype = torch.float32,
        on_bad_input: Literal["error", "skip"] = "error",
        process_group: "ProcessGroup | None" = None,
        **settings: Any,
    ) -> None:
        """`settings` are the configuration's other top-level keys, such as `device_budget` and `wire_dtype`.

        With no `seed`, one is drawn from PyTorch's generator.
        """
        super().__init__()
        config = {
            **settings,
            "tables": [_section("tables", table, Table) for table in tables],
            "optimizer": _section("optimizer", optimizer or SGD(), UpdateRule),
            "seed": seed,
            "output_dtype": output_dtype,
            "on_bad_input": on_bad_input,
        }
        if features is not None:
            config["features"] = [_section("features", feature, Feature) for feature in features]
        self._build(config, device, fused, process_group)

    @classmethod
    def from_config(
        cls: type[Bank],
        config: _document.Source,
        device: Device = None,
        fused: bool = True,
        *,
        process_group: "ProcessGroup | None" = None,
    ) -> Bank:
        """A bank from a configuration: a dict, or the path of a JSON file."""
        with _document.parsed(config) as parsed:
            checked = _document.written(parsed)
        # That leaves out a gradient_scale of 1, which is not the default of a sharded bank.
        asked = config if isinstance(config, Mapping) else json.loads(Path(config).read_bytes())
        checked["optimizer"] = asked.get("optimizer", {})
        if device is None and checked.get("device") in ("cpu", "cuda"):
            index = checked.get("device_index", -1)
            device = index if checked["device"] == "cuda" and index >= 0 else checked["device"]
        bank = cls.__new__(cls)
        torch.nn.Module.__init__(bank)
        bank._build(checked, device, fused, process_group)
        return bank

    @classmethod
    def from_checkpoint(
        cls: type[Bank],
        folder: _checkpoint.Path,
        device: Device = None,
        fused: bool = True,
        *,
        process_group: "ProcessGroup | None" = None,
        progress: _checkpoint.Progress | None = None,
        **settings: Any,
    ) -> Bank:
        """The bank that saved a checkpoint, loaded. `settings` replace top-level keys of the saved configuration."""
        if restored_keys := sorted(settings.keys() & {"seed", "optimizer"}):
            raise TypeError(
                f"from_checkpoint restores the saved {restored_keys[0]}: for another, make the bank with it and call "
                "load(folder, weights_only=True)"
            )
        bank = cls.from_config(_checkpoint.saved_config(folder) | settings, device, fused, process_group=process_group)
        bank.load(folder, progress=progress)
        return bank

    @classmethod
    def from_modules(cls: type[Bank], modules: _adoption.Modules, **options: Any) -> Bank:
        """A bank with a feature for each nn.EmbeddingBag or nn.Embedding, and a copy of their weights.

        Modules that share a weight share a table. `options` are those of the constructor; the device and the output's
        dtype default to the first module's.
        """
        tables, features, weights = _adoption.describe(modules)
        if weights:
            options = {"device": weights[0].device, "output_dtype": weights[0].dtype, **options}
        bank = cls(tables, features, **options)
        for index, weight in enumerate(weights):
            _adoption.copy_weight(weight, bank._trainer.tables, index)
        bank._trainer.frozen_by_modules = {index for index, table in enumerate(tables) if table.frozen}
        return bank

    def to_modules(self) -> torch.nn.ModuleDict:
        """A plain nn.EmbeddingBag or nn.Embedding for each feature, with a copy of its table. Collective if sharded."""
        return _adoption.to_modules(self._trainer.tables)

    def _build(self, config: _document.Config, device: Device, fused: bool, group: "ProcessGroup | None") -> None:
        if not fused and not config.get("optimizer", {}).get("exact", True):
            raise ValueError("an optimizer with exact=False cannot add up gradients: use fused=True")
        if any(table.get("borrowed") for table in config["tables"]):
            raise ValueError("a bank owns its tables: none can be borrowed")
        device, ranks, draws_seeds = resolve_device(device), None, config.get("seed", 0) is None
        if group is not None:
            with _document.parsed(config | {"seed": 0}) as parsed:
                ranks = Ranks.apart_from(group, device, _document.written(parsed).get("comm_timeout"))
        tables = Tables(config | {"seed": _drawn_seed(ranks)} if draws_seeds else config, device, ranks)
        tables.zero_padding_rows()
        trainer = Trainer(tables, fused, draws_seeds)
        self.anchor = trainer.anchor  # first, because with a trainer the tables' names are attributes too
        self._trainer = trainer
        self.optimizer = BankOptimizer(trainer)

    def forward(
        self,
        indices: Tensor | PerFeature | KeyedJagged | PreparedBatch,
        offsets: Tensor | PerFeature | None = None,
        per_sample_weights: Tensor | PerFeature | None = None,
        features: Sequence[str] | None = None,
        *,
        lengths: Tensor | PerFeature | None = None,
        as_dict: bool = False,
    ) -> Any:
        """Looks up `features`, by default all. Returns [samples, sum of dims] or, unpooled, [ids, largest dim].

        With `as_dict`, returns a view of that for each feature, by name.
        """
        trainer = self._trainer
        prepared: Sequence[Flight | None] = ()
        if isinstance(indices, PreparedBatch):
            if any(argument is not None for argument in (offsets, per_sample_weights, features, lengths)):
                raise ValueError("a prepared batch brings its own offsets, weights and features")
            request, prepared = indices.take(trainer)
        else:
            request = _batches.gather(trainer, features, indices, offsets, lengths, per_sample_weights)
        if request.is_one_lookup and not as_dict:
            return lookup(trainer, self.anchor, request.batches[0], *prepared)
        flights = zip(request.batches, prepared or [None] * len(request.batches), strict=True)
        outputs = [lookup(trainer, self.anchor, batch, flight) for batch, flight in flights]
        return assemble(trainer.tables, request, outputs, as_dict)

    @torch.compiler.disable
    def prepare(
        self,
        indices: Tensor | PerFeature | KeyedJagged,
        offsets: Tensor | PerFeature | None = None,
        per_sample_weights: Tensor | PerFeature | None = None,
        features: Sequence[str] | None = None,
        *,
        lengths: Tensor | PerFeature | None = None,
    ) -> PreparedBatch:
        """Starts on a later batch beside this one's work: groups its ids, fetches its rows, sends it to the ranks."""
        trainer = self._trainer
        return PreparedBatch(trainer, _batches.gather(trainer, features, indices, offsets, lengths, per_sample_weights))

    def all_rows(self, table: str) -> Tensor:
        """A whole table with a gradient, for a tied softmax or a penalty. This is a lookup of every row."""
        tables = self._trainer.tables
        index = tables.index(table)
        refuse_keyed(tables, [index], "all_rows has no fixed rows to give", "look up the ids of bank.keys(table)")
        offsets = torch.arange(tables.config["tables"][index]["rows"] + 1, device=tables.device)
        return lookup(self._trainer, self.anchor, Batch(tables.layout.select_table(index), offsets[:-1], offsets, None))

    @property
    def device(self) -> torch.device:
        return self._trainer.tables.device

    @property
    def fused(self) -> bool:
        return self._trainer.fused

    @property
    def table_names(self) -> list[str]:
        return list(self._trainer.tables.names)

    @property
    def feature_dims(self) -> dict[str, int]:
        """Each feature's dim, in the order of the output's columns."""
        layout = self._trainer.tables.layout
        return dict(zip(layout.feature_names, layout.dims, strict=True))

    @property
    def config(self) -> dict[str, Any]:
        """The configuration that the bank was made with, for `from_config`."""
        return copy.deepcopy(self._trainer.tables.config)

    @torch.compiler.disable
    def weight(self, table: str) -> Tensor:
        """A view of a table's rows. Writing to it changes the table. It takes no gradient: `all_rows` does.

        A keyed table gives a copy, in the order of `keys`, which refuses writes: use `insert`.
        """
        tables = self._trainer.tables
        return tables.weight(tables.index(table))

    @torch.compiler.disable
    def state(self, table: str) -> dict[str, Tensor]:
        """Views of a table's optimizer state: "sum", or "exp_avg" and "exp_avg_sq"."""
        tables = self._trainer.tables
        return tables.state(tables.index(table))

    def _keyed(self, table: str) -> KeyedTable:
        return KeyedTable(self._trainer.tables, self._trainer.tables.index(table))

    @torch.compiler.disable
    def keys(self, table: str) -> Tensor:
        """The ids that a keyed table stores, in the order of the rows of `weight`. Waits for the device."""
        return self._keyed(table).ids().to(self.device)

    def key_stats(self, table: str) -> KeyStats:
        """The size of a keyed table, and what its policy has done. Waits for the device."""
        return self._keyed(table).stats()

    def insert(self, table: str, ids: Ids, rows: Tensor) -> None:
        """Sets the weights of distinct ids in a keyed table. It stores those that are new, and never evicts."""
        self._keyed(table).insert(ids, rows)

    def remove(self, table: str, ids: Ids) -> None:
        """Deletes ids from a keyed table, which must have no pending gradient."""
        self._trainer.has_pending_gradient()  # which discards one that has been cleared
        self._keyed(table).remove(ids)

    def reserve_keys(self, table: str, rows: int) -> None:
        """Grows a keyed table's capacity ahead of need, as the replays of a CUDA graph cannot."""
        self._keyed(table).reserve(rows)

    def piece(self, table: str) -> Piece:
        """What this rank holds of a table, and where: the choices made for `auto`."""
        tables = self._trainer.tables
        return tables.piece(tables.index(table))

    def cache_stats(self, table: str | None = None) -> CacheStats:
        """The traffic of one host or cached table, by default of all. Waits for the device."""
        tables = self._trainer.tables
        return tables.cache_stats(ALL_TABLES if table is None else tables.index(table))

    def flush(self) -> None:
        """Writes cached rows back to their host tables, for memory that has left PyTorch, as a NumPy array has."""
        self._trainer.tables.flush()

    def freeze(self, table: str | None = None, frozen: bool = True) -> None:
        """Stops the training of a table, by default of all. `frozen=False` starts it again."""
        trainer = self._trainer
        index = ALL_TABLES if table is None else trainer.tables.index(table)
        trainer.tables.freeze(index, frozen)
        trainer.frozen_by_modules = set() if table is None else trainer.frozen_by_modules - {index}

    def reset_parameters(self) -> None:
        """Gives every table new initial rows and optimizer state. A bank that was given a seed repeats its first."""
        trainer, tables = self._trainer, self._trainer.tables
        with signals_deferred():
            if trainer.draws_seeds:
                tables.set_seed(_drawn_seed(tables.ranks))
            tables.reset()
            trainer.start_afresh()

    def reserve(self, rows: int) -> None:
        """Makes room for this many distinct rows in one step. Graphs captured earlier must be captured again."""
        self._trainer.reserve(rows)

    def check(self) -> BatchReport:
        """Waits for the device, and raises any BadBatchError or NotFiniteError that no call has reported yet."""
        report = self._trainer.tables.check()
        return BatchReport(report.bad_batches, report.skipped_indices, report.not_finite_rows)

    def full_state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """A copy of `state_dict()` with whole tables, on the CPU. All ranks must call this."""
        state: dict[str, Tensor] = made_whole(self.state_dict(prefix=prefix))
        return state

    def save(
        self,
        folder: _checkpoint.Path,
        *,
        extras: Mapping[str, bytes] | None = None,
        overwrite: bool = False,
        progress: _checkpoint.Progress | None = None,
    ) -> None:
        """Writes a checkpoint atomically, with the caller's `extras`. Calls `progress(bytes_done, bytes_in_all)`.

        It replaces a checkpoint whose tables or extras would be lost only with `overwrite`.
        """
        self._trainer.rates.send()
        with signals_deferred():
            _checkpoint.save(self._trainer.tables, folder, extras or {}, progress, overwrite)

    def load(
        self,
        folder: _checkpoint.Path,
        *,
        extras: Sequence[str] = (),
        weights_only: bool = False,
        partial: bool = False,
        grow: bool = False,
        progress: _checkpoint.Progress | None = None,
    ) -> dict[str, bytes]:
        """Verifies a checkpoint, loads it in place, and returns the extras named.

        `weights_only` leaves the optimizer as it is. `partial` passes over tables that only one side has. `grow`
        lets a table have more rows than were saved, and leaves those as they are.
        """
        trainer, tables = self._trainer, self._trainer.tables

        def follow_checkpoint() -> None:
            tables.follow_checkpoint()
            trainer.start_afresh()
            trainer.rates.fetch()
            trainer.rates.imply_initial_rates(_checkpoint.configured_rates(folder))

        trainer.rates.send()
        with signals_deferred():
            tables.note_change(range(len(tables.names)))
            return _checkpoint.load(
                tables,
                folder,
                extras,
                progress,
                follow_checkpoint,
                weights_only=weights_only,
                partial=partial,
                grow=grow,
            )

    def export(
        self,
        folder: _checkpoint.Path,
        dtype: _export.Dtype = None,
        *,
        changes: bool = False,
        extras: Mapping[str, bytes] | None = None,
        overwrite: bool = False,
        progress: _checkpoint.Progress | None = None,
    ) -> None:
        """Writes the tables for serving. `dtype` is "int8", "int4", "f16", "bf16", "f32" or a dict by table.

        With `changes`, it writes only what differs from this bank's last export, which needs `track_changes=True`.
        """
        with signals_deferred():
            _export.export(
                self._trainer.tables, folder, dtype, extras or {}, progress, changes=changes, overwrite=overwrite
            )

    def load_weights(
        self,
        path: _checkpoint.Path,
        tensors: Mapping[str, str] | None = None,
        *,
        progress: _checkpoint.Progress | None = None,
    ) -> None:
        """Reads weights from any .safetensors file. `tensors` maps tables to tensors; by default, to NAME.weight."""
        tables = self._trainer.tables
        chosen = [index for index, name in enumerate(tables.names) if not tensors or name in tensors]
        refuse_keyed(tables, chosen, "load_weights cannot tell whose rows a tensor has", "use bank.insert")
        with signals_deferred():
            tables.note_change(range(len(tables.names)))
            _checkpoint.import_weights(tables, path, tensors, progress)

    def extra_repr(self) -> str:
        tables = self._trainer.tables
        kind = tables.config["optimizer"].get("kind", "sgd")
        counts = f"tables={len(tables.names)}, features={len(tables.layout.dims)}"
        return f"{counts}, optimizer={kind}, device={self.device}, fused={self.fused}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_trainer" not in vars(self):
                raise
        return _state.follow(self._trainer.tables, name)

    def __setattr__(self, name: str, value: Any) -> None:
        trainer = vars(self).get("_trainer")
        if trainer is not None and name == "training":
            trainer.in_eval_mode = not value
        elif trainer is not None and name == "anchor" and value is not trainer.anchor:
            if hasattr(value, "device_mesh"):
                trainer.adopt_fsdp_anchor(value)
            elif not trainer.under_fsdp:  # otherwise FSDP is lending the gathered parameter to a forward
                raise EmbankError(
                    "a bank's anchor cannot be replaced, as DataParallel and FullyShardedDataParallel would: use "
                    "DistributedDataParallel or fully_shard, or list the anchor in ignored_states"
                )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._trainer.in_eval_mode = not self.training

    def _apply(self: Bank, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Bank:
        """Behind .to(), .cuda(), .half() and the like: makes new tables if the device or a dtype changes."""
        trainer = self._trainer
        old = trainer.tables
        converted = {name: fn(torch.zeros(1, dtype=dtype, device=old.device)) for name, dtype in FLOATS_BY_NAME.items()}
        device = resolve_device(converted["f32"].device)
        if device.type == "cpu" and converted["f32"].is_shared() and any(map(old.trains, range(len(old.names)))):
            raise EmbankError(
                "a bank's tables cannot be moved to shared memory, so each process would train a copy of its own: "
                "freeze the bank, or shard it with process_group="
            )
        config, changed = self.config, device != old.device
        for section, key in [(config, "output_dtype"), *((table, "dtype") for table in config["tables"])]:
            name = section.get(key, "f32")
            section[key] = converted[name].dtype
            changed |= section[key] != FLOATS_BY_NAME[name]
        if changed:
            if trainer.has_pending_gradient():
                raise RuntimeError("the bank has a pending gradient: call step() or zero_grad() before converting it")
            tables = restored(config, converted["f32"], old.contents())
            with signals_deferred(), as_plain_tensors():
                trainer.anchor.grad = None
                trainer.anchor.data = trainer.anchor.data.to(device)
                trainer.adopt(tables)
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}anchor"]
        self._trainer.tables.check()
        destination.update(_state.values(self._trainer.tables, prefix))

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = dict.fromkeys(_state.keys(self._trainer.tables, prefix))
        if self._trainer.tables.keyed and self._trainer.has_pending_gradient():
            raise EmbankError("a keyed table cannot load while a gradient is pending: call step() or zero_grad() first")
        missing_keys.extend(key for key in own if key not in state_dict)
        error_msgs.extend(_state.load(self._trainer.tables, prefix, state_dict))
        # The anchor is never loaded: that could put another tensor in its place, without the hook that starts updates.
        anchor = f"{prefix}anchor"
        rest = {key: value for key, value in state_dict.items() if key not in own and key != anchor}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if anchor in missing_keys:
            missing_keys.remove(anchor)


def _drawn_seed(ranks: Ranks | None) -> int:
    """From PyTorch's generator. Every rank draws one, so that their generators stay in step, and takes rank 0's."""
    seed = int(torch.randint(2**53, (), device="cpu"))
    return seed if ranks is None else ranks.gather([seed])[0][0]


def _section(argument: str, value: Any, kind: type[Table | Feature | UpdateRule]) -> dict[str, Any]:
    if not isinstance(value, kind):
        expected = "an optimizer such as embank.Adagrad()" if kind is UpdateRule else f"embank.{kind.__name__} objects"
        raise TypeError(f"{argument} takes {expected}, not {value!r}")
    return value.to_dict()
