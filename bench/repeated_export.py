"""Writes a workload's export directly, in the format that docs/exports.md gives, with one block of rows repeated.

A bank would need the workload's tables in memory, and would have to quantize hundreds of millions of rows whose values
do not matter to a lookup's time. The checksums come from the system's xxHash library, which building Embank needs too.
"""

import ctypes
import functools
import json
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from workload import Batch, Workload

BLOCK_ROWS = 1021  # a prime, so that reading at a wrong power of two gives a wrong row
OPERATORS = {"int8": "embedding_bag_byte", "int4": "embedding_bag_4bit"}
GENERATION = f"{1:016x}"

xxhash = ctypes.CDLL("libxxhash.so.0")
xxhash.XXH3_createState.restype = ctypes.c_void_p
xxhash.XXH3_64bits_digest.restype = ctypes.c_uint64


def checksum(pieces: Iterable[torch.Tensor]) -> str:
    state = ctypes.c_void_p(xxhash.XXH3_createState())
    xxhash.XXH3_64bits_reset(state)
    for piece in pieces:
        xxhash.XXH3_64bits_update(state, ctypes.c_void_p(piece.data_ptr()), ctypes.c_size_t(len(piece)))
    digest = xxhash.XXH3_64bits_digest(state)
    xxhash.XXH3_freeState(state)
    return f"{digest:016x}"


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


@functools.cache
def block(dim: int, dtype: str) -> torch.Tensor:
    """Random rows, as PyTorch packs them."""
    values = torch.rand(BLOCK_ROWS, dim, generator=torch.Generator().manual_seed(dim)) * 2 - 1
    packed: torch.Tensor = getattr(torch.ops.quantized, f"{OPERATORS[dtype]}_prepack")(values)
    return packed


def expected_output(workload: Workload, dtype: str, batch: Batch) -> torch.Tensor:
    """For a batch on the CPU."""
    look_up = getattr(torch.ops.quantized, f"{OPERATORS[dtype]}_rowwise_offsets")
    size, outputs = (len(batch.offsets) - 1) // len(workload.features), []
    for f, feature in enumerate(workload.features):
        rows, offsets = block(workload.tables[feature.table].dim, dtype), batch.offsets[f * size : (f + 1) * size + 1]
        span = slice(int(offsets[0]), int(offsets[-1]))
        weights = None if batch.weights is None else batch.weights[span]
        ids = batch.indices[span] % BLOCK_ROWS
        outputs.append(look_up(rows, ids, offsets - span.start, per_sample_weights=weights, include_last_offset=True))
    return torch.cat(outputs, 1)


def file_pieces(workload: Workload, dtype: str, piece_bytes: int) -> list[torch.Tensor]:
    """The bytes of the safetensors file, in pieces that share their memory."""
    blocks = {table.dim: block(table.dim, dtype) for table in workload.tables}
    repeated = {dim: rows.flatten().repeat(max(1, piece_bytes // rows.numel())) for dim, rows in blocks.items()}
    header, pieces, start = {}, [], 0
    for t, table in enumerate(workload.tables):
        width, piece = blocks[table.dim].shape[1], repeated[table.dim]
        end = start + table.rows * width
        header[f"t{t}.weight"] = {"dtype": "U8", "shape": [table.rows, width], "data_offsets": [start, end]}
        pieces += [piece[: end - at] for at in range(start, end, len(piece))]
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return [as_tensor(struct.pack("<Q", len(text)) + text), *pieces]


def manifest(workload: Workload, dtype: str, file: dict[str, Any]) -> bytes:
    tables = [{"name": f"t{t}", "rows": table.rows, "dim": table.dim} for t, table in enumerate(workload.tables)]
    parts = [
        {"name": "weight", "dtype": "U8", "columns": block(table.dim, dtype).shape[1]} for table in workload.tables
    ]
    pieces = [{"table": table["name"], "rows": table["rows"], "columns": table["dim"]} for table in tables]
    features = [{"name": f"f{f}", "table": f"t{feature.table}"} for f, feature in enumerate(workload.features)]
    blank = "0" * 16
    text = json.dumps(
        {
            "format": "embank-checkpoint",
            "version": 2,
            "checksum": blank,
            "generation": GENERATION,
            "contents": "export",
            "world_size": 1,
            "seed": 0,
            "tables": [
                {**table, "dtype": "f32", "encoding": dtype, "parts": [part]}
                for table, part in zip(tables, parts, strict=True)
            ],
            "files": [{**file, "pieces": pieces}],
            "config": {"tables": tables, "features": features},
        }
    )
    return text.replace(blank, checksum([as_tensor(text.encode())]), 1).encode()


def write(workload: Workload, dtype: str, folder: Path, piece_bytes: int) -> None:
    """The manifest comes last, so a folder that has one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces, name = file_pieces(workload, dtype, piece_bytes), f"embank-{GENERATION}-0-0.safetensors"
    with ThreadPoolExecutor(1) as beside, (folder / name).open("wb") as file:
        hashing = beside.submit(checksum, pieces)
        file.writelines(piece.numpy().data for piece in pieces)
    saved = {"name": name, "bytes": sum(map(len, pieces)), "checksum": hashing.result()}
    (folder / "manifest.json").write_bytes(manifest(workload, dtype, saved))
