"""libembank through ctypes: the structs and calls of include/embank/."""

import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from . import errors

OK, BAD_BATCH, OUT_OF_MEMORY, COMM_ERROR, NOT_FINITE = 0, 2, 3, 8, 9
FAULTS = (BAD_BATCH, NOT_FINITE)  # a call that returns one has done its work, and reports what the device has found
ALL_TABLES = -1
WEIGHTS, FIRST_MOMENT, SECOND_MOMENT = range(3)
MAX_COUNT = 2**30 - 1  # of a lookup's ids, and of its bags

DTYPE_NAMES = ("f32", "f16", "bf16", "f64", "i32", "i64")  # in the order of embank_dtype

_EXCEPTIONS: dict[int, type[errors.EmbankError]] = {
    1: errors.InvalidArgumentError,
    BAD_BATCH: errors.BadBatchError,
    OUT_OF_MEMORY: errors.OutOfMemoryError,
    NOT_FINITE: errors.NotFiniteError,
    6: errors.FileError,
    7: errors.DamagedFileError,
    COMM_ERROR: errors.CommunicationError,
}


def struct(name: str, /, **fields: Any) -> Any:
    """A struct type that starts with its size. Its `of` makes one from the fields after that."""
    kind: Any = type(name, (ctypes.Structure,), {"_fields_": [("size", c_size_t), *fields.items()]})
    kind.of = staticmethod(functools.partial(kind, ctypes.sizeof(kind)))
    return kind


_to = ctypes.POINTER
_handle = _stream = c_void_p

Info = struct(
    "Info", config=c_void_p, device_name=c_char_p, weight_bytes=c_int64, state_bytes=c_int64, pending_bytes=c_int64
)
Matrix = struct("Matrix", data=c_void_p, stride=c_int64, dtype=c_int)
View = struct("View", data=c_void_p, rows=c_int64, columns=c_int64, stride=c_int64, dtype=c_int, on_host=c_bool)
TableState = struct("TableState", lr=c_double, steps=c_int64, frozen=c_bool)
Limits = struct(
    "Limits",
    max_batch_size=c_int64,
    max_indices=c_int64,
    features=_to(c_int64),
    feature_count=c_int64,
    forward_only=c_bool,
    padding=ctypes.c_char * 7,
    raw_rows=c_bool,
)
Batch = struct(
    "Batch",
    batch_size=c_int64,
    index_count=c_int64,
    indices=c_void_p,
    offsets=c_void_p,
    weights=c_void_p,
    index_dtype=c_int,
    offset_dtype=c_int,
    weight_dtype=c_int,
    padding=c_int,
    recomputed=c_bool,
    backward_follows=c_bool,
)
Gradients = struct("Gradients", output=c_void_p, stride=c_int64, dtype=c_int, weights=c_void_p)
TableGradient = struct(
    "TableGradient",
    table=c_int64,
    values=c_void_p,
    stride=c_int64,
    dtype=c_int,
    rows=c_void_p,
    count=c_void_p,
    capacity=c_int64,
)
GradientOutput = struct("GradientOutput", tables=_to(TableGradient), table_count=c_int64, table_stride=c_size_t)
StepOptions = struct("StepOptions", scale=c_void_p, skip=c_void_p)
Bags = struct(
    "Bags",
    feature_count=c_int64,
    batch_size=c_int64,
    lengths=c_void_p,
    starts=_to(c_void_p),
    totals=_to(c_int64),
    dtype=c_int,
)
Report = struct(
    "Report",
    fault=c_int,
    feature=c_int64,
    sample=c_int64,
    value=c_int64,
    bad_batches=c_int64,
    skipped_indices=c_int64,
    rank=c_int,
    table=c_int64,
    not_finite_rows=c_int64,
)
LookupInfo = struct(
    "LookupInfo", feature_count=c_int64, width=c_int64, workspace_bytes=c_int64, pooled=c_bool, received_indices=c_int64
)
CacheStats = struct(
    "CacheStats", hits=c_int64, misses=c_int64, overflows=c_int64, bytes_fetched=c_int64, bytes_written=c_int64
)
KeyStats = struct("KeyStats", rows=c_int64, capacity=c_int64, admitted=c_int64, evicted=c_int64, refused=c_int64)
KeyState = struct(
    "KeyState",
    rows=c_int64,
    ids=c_void_p,
    last_used=c_void_p,
    uses=c_void_p,
    counts=c_void_p,
    sketch=c_void_p,
    sketch_words=c_int64,
)

Progress = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int64)
Extra = struct("Extra", name=c_char_p, data=c_void_p, bytes=c_int64)
CheckpointOptions = struct(
    "CheckpointOptions",
    extras=_to(Extra),
    extra_count=c_int64,
    extra_stride=c_size_t,
    progress=Progress,
    context=c_void_p,
    weights_only=c_bool,
    partial=c_bool,
    padding=ctypes.c_char * 6,
    overwrite=c_bool,
    grow=c_bool,
)
CheckpointInfo = struct("CheckpointInfo", generation=c_uint64, parent=c_uint64, world_size=c_int, contents=c_int)
TableExport = struct("TableExport", table=c_char_p, dtype=c_int)
ExportOptions = struct(
    "ExportOptions",
    dtype=c_int,
    changes=c_bool,
    overwrite=c_bool,
    tables=_to(TableExport),
    table_count=c_int64,
    table_stride=c_size_t,
    extras=_to(Extra),
    extra_count=c_int64,
    extra_stride=c_size_t,
    progress=Progress,
    context=c_void_p,
)
WeightSource = struct("WeightSource", table=c_char_p, tensor=c_char_p)
ImportOptions = struct(
    "ImportOptions",
    sources=_to(WeightSource),
    source_count=c_int64,
    source_stride=c_size_t,
    progress=Progress,
    context=c_void_p,
)
ServingOptions = struct("ServingOptions", device=c_int, device_index=c_int)
ServingInfo = struct(
    "ServingInfo", config=c_void_p, device_name=c_char_p, device=c_int, device_index=c_int, generation=c_uint64
)
ServingTableInfo = struct("ServingTableInfo", rows=c_int64, mapped_bytes=c_int64, private_bytes=c_int64, dtype=c_int)

AllToAll = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, _to(c_int64), c_void_p, _to(c_int64), _stream)
AllReduce = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int64, c_int, _stream)
Wait = ctypes.CFUNCTYPE(c_int, c_void_p, _stream)
Comm = struct(
    "Comm",
    context=c_void_p,
    rank=c_int,
    world_size=c_int,
    device=c_int,
    device_index=c_int,
    all_to_all=AllToAll,
    all_reduce=AllReduce,
    wait=Wait,
)
Piece = struct("Piece", sharding=c_int, first_row=c_int64, rows=c_int64, first_column=c_int64, columns=c_int64)
# As far as `comm`, the one field that JSON cannot set.
Config = struct(
    "Config",
    tables=c_void_p,
    table_count=c_int64,
    table_stride=c_size_t,
    features=c_void_p,
    feature_count=c_int64,
    feature_stride=c_size_t,
    optimizer=c_void_p,
    seed=c_uint64,
    device=c_int,
    device_index=c_int,
    threads=c_int,
    output_dtype=c_int,
    on_bad_input=c_int,
    oversubscribe=c_bool,
    device_budget=c_int64,
    comm=_to(Comm),
)

_SIGNATURES: dict[str, list[Any]] = {
    "document_load": [c_char_p, _to(_handle)],
    "document_parse": [c_char_p, c_size_t, _to(_handle)],
    "document_destroy": [_handle],
    "document_config": [_handle, _to(_handle)],
    "config_write": [_handle, c_char_p, c_size_t, _to(c_size_t)],
    "create": [_handle, _to(_handle)],
    "destroy": [_handle],
    "describe": [_handle, _to(Info)],
    "table_view": [_handle, c_int64, c_int, _to(View)],
    "bind": [_handle, c_int64, _to(Matrix), _stream],
    "set_lr": [_handle, c_int64, c_double, _stream],
    "set_frozen": [_handle, c_int64, c_bool, _stream],
    "set_steps": [_handle, c_int64, c_int64, _stream],
    "set_seed": [_handle, c_uint64],
    "reset": [_handle],
    "get_state": [_handle, c_int64, _to(TableState)],
    "lookup_create": [_handle, _to(Limits), _to(_handle)],
    "lookup_destroy": [_handle],
    "prepare": [_handle, _to(Batch), _stream],
    "forward": [_handle, _to(Batch), _to(Matrix), _stream],
    "backward": [_handle, _to(Gradients), _stream],
    "gradient": [_handle, _to(Gradients), _to(GradientOutput), _stream],
    "reserve": [_handle, c_int64],
    "accumulate": [_handle, _to(Gradients), _stream],
    "pending_norm": [_handle, c_void_p, _stream],
    "step": [_handle, _to(StepOptions), _stream],
    "discard": [_handle, _stream],
    "offsets": [_handle, _to(Bags), c_void_p, c_int, _stream],
    "check": [_handle, _to(Report)],
    "lookup_describe": [_handle, _to(LookupInfo)],
    "flush": [_handle],
    "get_cache_stats": [_handle, c_int64, _to(CacheStats)],
    "make_room": [_handle, _to(Batch), _to(c_int64), _stream],
    "reserve_keys": [_handle, c_int64, c_int64],
    "get_key_stats": [_handle, c_int64, _to(KeyStats)],
    "read_keys": [_handle, c_int64, c_int64, c_int64, c_void_p],
    "find_keys": [_handle, c_int64, c_void_p, c_int64, c_void_p],
    "insert": [_handle, c_int64, c_void_p, c_int64, c_void_p],
    "remove": [_handle, c_int64, c_void_p, c_int64],
    "get_key_state": [_handle, c_int64, _to(KeyState)],
    "set_key_state": [_handle, c_int64, _to(KeyState)],
    "save": [_handle, c_char_p, _to(CheckpointOptions)],
    "load": [_handle, c_char_p, _to(CheckpointOptions)],
    "checkpoint_extra_sizes": [c_char_p, _to(c_char_p), c_int64, _to(c_int64)],
    "checkpoint_describe": [c_char_p, _to(CheckpointInfo)],
    "checkpoint_config": [c_char_p, _to(_handle)],
    "checkpoint_extra": [c_char_p, c_char_p, c_void_p, c_int64, _to(c_int64)],
    "serving_open": [c_char_p, _to(ServingOptions), _to(_handle)],
    "serving_close": [_handle],
    "serving_apply": [_handle, c_char_p],
    "serving_describe": [_handle, _to(ServingInfo)],
    "serving_describe_table": [_handle, c_int64, _to(ServingTableInfo)],
    "serving_lookup_create": [_handle, _to(c_int64), c_int64, _to(_handle)],
    "serving_lookup_destroy": [_handle],
    "serving_forward": [_handle, _to(Batch), _to(Matrix), _stream],
    "serving_forward_host": [_handle, _to(Batch), _to(Matrix)],
    "serving_queue": [_handle, _to(Batch), _to(Matrix), c_void_p, _stream],
    "export": [_handle, c_char_p, _to(ExportOptions)],
    "export_checkpoint": [c_char_p, c_char_p, _to(ExportOptions)],
    "import_weights": [_handle, c_char_p, _to(ImportOptions)],
    "table_piece": [_handle, c_int64, _to(Piece)],
    "refuse_batch": [_handle, c_char_p, _stream],
    "hash_text": [c_char_p, c_size_t],
    "set_last_error": [c_char_p],
}


def _load() -> ctypes.CDLL:
    path = os.environ.get("EMBANK_LIBRARY") or Path(__file__).parent / "lib" / "libembank.so"
    try:
        library = ctypes.CDLL(os.fspath(path))
    except OSError as error:
        raise ImportError(
            f"cannot load Embank's library: {error}. Install the package with pip or, to run it from a checkout, "
            "set EMBANK_LIBRARY to the path of a built libembank.so"
        ) from error
    library.embank_version.restype = library.embank_last_error.restype = c_char_p
    library.embank_hash_text.restype = c_uint64
    for name, arguments in _SIGNATURES.items():
        getattr(library, f"embank_{name}").argtypes = arguments
    return library


lib = _load()


def last_error(status: int) -> errors.EmbankError:
    return _EXCEPTIONS.get(status, errors.EmbankError)(lib.embank_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status != OK:
        raise last_error(status)
