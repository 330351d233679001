"""Records a data loader's batches of ids, for `embank-bench --batches`. docs/benchmark.md has the format."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

MOST_BATCHES = 65536
_DTYPES = {torch.int32: "I32", torch.int64: "I64", torch.float32: "F32"}

_Parts = tuple[Tensor, Tensor, Tensor | None]  # the indices, offsets and weights of all features, as the file has them


def _tensor(what: str, given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{what} must be a torch.Tensor, not {type(given).__name__}")
    return given


def _integers(what: str, given: Any) -> Tensor:
    tensor = _tensor(what, given)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{what} must be a tensor of int32 or int64, not {tensor.dtype}")
    return tensor.cpu()


def _one_feature(name: str, ids: Any, starts: Any, weights: Tensor | None) -> _Parts:
    """Returns the bags' starts in place of offsets."""
    ids = _integers(f"the ids of feature {name!r}", ids)
    if weights is not None and _tensor(f"the weights of feature {name!r}", weights).shape != ids.shape:
        raise ValueError(f"feature {name!r} has weights of shape {tuple(weights.shape)} for ids of {tuple(ids.shape)}")
    if starts is None:
        return ids.flatten(), torch.arange(len(ids)) * ids.shape[1:].numel(), weights
    starts = _integers(f"the offsets of feature {name!r}", starts)
    if starts.dim() != 1 or starts[:1].any() or (starts > ids.numel()).any() or (starts.diff() < 0).any():
        raise ValueError(f"the offsets of feature {name!r} must rise from 0 to at most {ids.numel()}")
    return ids.flatten(), starts.long(), weights


def _join(names: Sequence[str], indices: Mapping[str, Any], offsets: Any, weights: Any) -> _Parts:
    if missing := [name for name in names if name not in indices]:
        raise ValueError(f"there are no ids for feature {missing[0]!r}")
    if not all(given is None or isinstance(given, Mapping) for given in (offsets, weights)):
        raise TypeError("beside a dict of ids, the offsets and the weights must be dicts too")
    parts = [_one_feature(name, indices[name], (offsets or {}).get(name), (weights or {}).get(name)) for name in names]
    bounds, total = [], 0
    for name, (ids, starts, _) in zip(names, parts, strict=True):
        if len(starts) != len(parts[0][1]):
            raise ValueError(f"feature {name!r} has {len(starts)} bags, but {names[0]!r} has {len(parts[0][1])}")
        bounds.append(starts + total)
        total += len(ids)
    joined = None
    if any(given is not None for _, _, given in parts):
        joined = torch.cat(
            [torch.ones(len(ids)) if given is None else given.cpu().flatten() for ids, _, given in parts]
        )
    return torch.cat([ids for ids, _, _ in parts]), torch.cat([*bounds, torch.tensor([total])]), joined


def _split_keyed(jagged: Any) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """A KeyedJaggedTensor as dicts of ids, bag starts and weights."""
    keys, offsets, all_weights = jagged.keys(), jagged.offsets().cpu(), jagged.weights_or_none()
    size, rest = divmod(len(offsets) - 1, len(keys))
    if rest or (hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key()):
        raise ValueError("all the keys need one batch size")
    ids, starts, weights = {}, {}, {}
    for place, key in enumerate(keys):
        bounds = offsets[place * size : (place + 1) * size + 1]
        ids[key], starts[key] = jagged.values()[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0]
        if all_weights is not None:
            weights[key] = all_weights[bounds[0] : bounds[-1]]
    return ids, starts, weights


def _parts_of(batch: Any, names: Sequence[str] | None) -> tuple[_Parts, Sequence[str] | None]:
    """Also returns the features' names, which the first batch settles if the caller did not."""
    if hasattr(batch, "weights_or_none"):
        batch = _split_keyed(batch)
    arguments = list(batch) if isinstance(batch, tuple | list) else [batch]
    if not 1 <= len(arguments) <= 3:
        raise TypeError(f"it has {len(arguments)} items, but must be (indices, offsets) or (indices, offsets, weights)")
    indices, offsets, weights = arguments + [None] * (3 - len(arguments))
    if isinstance(indices, Mapping):
        names = list(indices) if names is None else names
        return _join(names, indices, offsets, weights), names
    indices, offsets = _integers("indices", indices), _integers("offsets", offsets)
    if indices.dim() != 1 or offsets.dim() != 1 or (names and (len(offsets) - 1) % len(names)):
        raise ValueError("one tensor of indices must be 1-D, with features * batch_size + 1 offsets")
    if weights is not None and _tensor("weights", weights).shape != indices.shape:
        raise ValueError(f"there are weights of shape {tuple(weights.shape)} for {len(indices)} indices")
    return (indices, offsets, weights), names


def _append(data: IO[bytes], tensor: Tensor) -> dict[str, Any]:
    """Writes the tensor's bytes, and returns its entry in the header."""
    start, raw = data.tell(), bytearray(tensor.numel() * tensor.element_size())
    if raw:
        torch.frombuffer(raw, dtype=tensor.dtype).copy_(tensor.detach())
    data.write(raw)
    return {"dtype": _DTYPES[tensor.dtype], "shape": [tensor.numel()], "data_offsets": [start, data.tell()]}


def record_batches(
    path: str | os.PathLike[str],
    batches: Iterable[Any],
    features: Sequence[str] | None = None,
    *,
    limit: int = MOST_BATCHES,
) -> int:
    """Writes the first `limit` batches to a file, and returns how many there were.

    A batch is a KeyedJaggedTensor, a dict of ids by feature, or a bank's arguments `(indices, offsets)` or
    `(indices, offsets, weights)`, as tensors or as dicts. `features` chooses among a batch's keys, or names the
    features of plain tensors.
    """
    if not 1 <= limit <= MOST_BATCHES:
        raise ValueError(f"limit is {limit}; it must be from 1 to {MOST_BATCHES}")
    if isinstance(features, str):
        raise TypeError(f"features must be a list of names, such as [{features!r}]")
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    header: dict[str, Any] = {}
    count = 0
    # The header comes first and gives every tensor's place, so the tensors wait in a file of their own.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, Path(folder, "data").open("w+b") as data:
        for batch in itertools.islice(batches, limit):
            try:
                (indices, offsets, weights), features = _parts_of(batch, features)
            except (TypeError, ValueError) as mistake:
                raise type(mistake)(f"batch {count}: {mistake}") from None
            header[f"{count}.indices"], header[f"{count}.offsets"] = _append(data, indices), _append(data, offsets)
            if weights is not None:
                header[f"{count}.weights"] = _append(data, weights.float())
            count += 1
        if count == 0:
            raise ValueError("there are no batches to record")
        if features is not None:
            header["__metadata__"] = {"features": json.dumps(list(features))}
        text, whole = json.dumps(header).encode(), Path(folder, "whole")
        with whole.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            data.seek(0)
            shutil.copyfileobj(data, file)
        whole.replace(target)
    return count
