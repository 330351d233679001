"""Views of a bank's tables, which can be read and written like any tensor, but take no gradient."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ._calls import name_of, read_by, written_by
from ._private import as_plain_tensors, in_optimizer_or_clipping
from .errors import EmbankError

if TYPE_CHECKING:
    from ._tables import Tables

_NO_GRADIENT = (
    "a view of a bank's table takes no gradient, so the table would not learn from this: use bank.all_rows(table) "
    "for the rows with a gradient, or call .detach() on the view"
)
_NOT_FOR_OPTIMIZERS = (
    "a view of a bank's table takes no gradient, so stepping or clipping it would do nothing: give the bank its rule "
    "with optimizer=, or Table(optimizer=) for one table, and clip bank.parameters()"
)

_ATTRIBUTES_WITH_ROWS = ("get data", "get T", "get mT", "get H", "get mH", "get real", "get __cuda_array_interface__")
_READS_NO_ROWS = ("size", "dim", "numel", "nelement", "len", "element_size", "is_contiguous", "is_floating_point")
_DETACHING = ("detach", "get data", "clone")
_OF_THE_STORAGE = ("untyped_storage", "storage", "data_ptr", "storage_offset", "stride")
_RANDOM = (
    *(f"{name}_" for name in ("normal", "uniform", "kaiming_uniform", "bernoulli", "random", "exponential")),
    *(f"{name}_" for name in ("cauchy", "log_normal", "geometric")),
    *(f"{name}_like" for name in ("rand", "randn", "randint")),
)


class Origin(NamedTuple):
    tables: "Tables"
    table: int

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A tool that copies a view's memory and then its attributes, as async_save does, must not copy the bank."""


class _ComparableWithParameters(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        """torch.testing.assert_close compares two tensors only if one is an instance of the other's class."""
        return type(instance) in (cls, torch.nn.Parameter)


class TableView(Tensor, metaclass=_ComparableWithParameters):
    """Part of a table's memory or, with no `origin`, a result that was computed from such a view.

    A keyed table's rows move, so its views show a copy. They refuse writes, which would not reach the table.

    If it is `attached`, it stands where a parameter that needs a gradient would, so it may not enter autograd's graph.
    """

    origin: Origin | None = None
    attached = False
    is_saved_value = False  # of a state_dict

    @classmethod
    def of(cls, tensor: Tensor, origin: Origin | None, attached: bool) -> "TableView":
        view = tensor.as_subclass(cls)
        view.origin, view.attached = origin, attached
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_on_views(func, types, args, kwargs or {})

    def plain(self) -> Tensor:
        """The same memory, as it is now."""
        if self.origin is not None:
            self.origin.tables.bring_home(self.origin.table)
        with as_plain_tensors():
            return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.plain().clone())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, format_spec: str) -> str:
        return format(self.plain(), format_spec)

    @functools.cached_property
    def _packed(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def needs_gradient(self) -> bool:
        return self.attached and (self.origin is None or self.origin.tables.trains(self.origin.table))


@torch.compiler.disable
def _call_on_views(func: Any, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in _READS_NO_ROWS or (name.startswith("get ") and name not in _ATTRIBUTES_WITH_ROWS):
        with as_plain_tensors():
            value = func(*args, **kwargs)
        if name == "get grad" and value is None and args[0].needs_gradient() and in_optimizer_or_clipping():
            raise EmbankError(_NOT_FOR_OPTIMIZERS)
        return value
    if name in _OF_THE_STORAGE and args[0].is_saved_value and not args[0].is_contiguous():
        # Writers such as safetensors refuse a tensor that does not fill its storage, as padded rows do not.
        return func(args[0]._packed.copy_(args[0].plain()), *args[1:], **kwargs)

    if name == "set data" and _same_elements(*args):  # the end of `view.data *= 2`
        return None
    if name in ("requires_grad_", "set requires_grad"):
        _check_requires_grad(*args, *kwargs.values())

    views = [tensor for tensor in read_by(name, args, kwargs) if type(tensor) is TableView]
    written = [view.origin for view in written_by(name, args, kwargs) if type(view) is TableView and view.origin]
    for origin in {view.origin for view in views if view.origin}:
        _check_use(origin, name, origin in written)
    attached = torch.is_grad_enabled() and any(view.needs_gradient() for view in views)
    if attached and name == "backward":
        raise EmbankError(_NO_GRADIENT)

    if name == "get data":  # unlike `.data`, this shares the count of writes
        func = Tensor.detach
    with torch.set_grad_enabled(torch.is_grad_enabled() and not written):
        if any(kind not in (Tensor, TableView) for kind in types):  # give the other subclass its turn
            result = func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        else:
            with as_plain_tensors():
                result = func(*args, **kwargs)
    if name in ("numpy", "array") and views[0].origin and views[0].origin.table in views[0].origin.tables.keyed:
        result.flags.writeable = result.flags.owndata
    for tables, table in written:
        tables.note_write(table)
    if written or name.endswith("_like") or name.startswith("new_"):
        return result
    with as_plain_tensors():
        return _followed(result, views, attached and name not in _DETACHING)


def _same_elements(view: Tensor, other: Tensor) -> bool:
    with as_plain_tensors():
        return type(other) is TableView and view.dtype == other.dtype and view.is_set_to(other)


def _check_requires_grad(view: TableView, wanted: bool = True) -> None:
    if view.origin is not None and view.attached and wanted != view.needs_gradient():
        raise EmbankError(
            "requires_grad on a view does not start or stop its table's training: use bank.freeze(table), or "
            "bank.freeze(table, False)"
        )


def _check_use(origin: Origin, name: str, writes: bool) -> None:
    tables, table = origin
    if writes and table in tables.keyed:
        raise EmbankError(
            f"table {tables.names[table]!r} is keyed, so this is a copy, and a write would not reach the table: set "
            "rows with bank.insert(table, ids, rows), or call .clone() for a tensor of your own"
        )
    if writes and name == "set data":
        raise EmbankError("assigning to .data would cut a view off from its table: write with .copy_(rows)")
    if tables.sharded and name in _RANDOM:
        raise EmbankError(
            f"{name} on a view of a sharded bank would repeat one rank's numbers on another, or make the copies of a "
            "replicated table differ: use Table(init=), or give whole tables to load_state_dict"
        )
    if name in ("numpy", "array", "dlpack", "data_ptr"):  # what is written through these is not seen
        tables.note_exposure(table)
    tables.bring_home(table)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.plain() if type(value) is TableView else value


def _followed(result: Any, views: list[TableView], attached: bool) -> Any:
    """Makes a view of a result that is in a table's memory, and marks one that a gradient should pass through."""
    if isinstance(result, list | tuple) and any(isinstance(part, Tensor) for part in result[:1]):
        return type(result)([_followed(part, views, attached) for part in result])
    if not isinstance(result, Tensor):
        return result
    if attached and result.requires_grad:
        raise EmbankError(_NO_GRADIENT)
    if type(result) is not Tensor or result.layout is not torch.strided:
        return result
    address = result.untyped_storage().data_ptr()
    for view in views:
        if view.origin and view.untyped_storage().data_ptr() == address:
            return TableView.of(result, view.origin, attached)
    return TableView.of(result, None, True) if attached and result.is_floating_point() else result
