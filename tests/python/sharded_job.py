"""One rank of test_sharding.py, started by torchrun with the device and a scratch folder."""

import copy
import faulthandler
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import embank
import sharded_keys
import sharded_tools
from embank import _abi
from twins import FEATURES, SHAPES, WIDTH, Model, make_bank

DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def sharded_bank(shardings, *arguments, **options):
    table_options = [{"sharding": sharding} for sharding in shardings]
    return make_bank(DEVICE, *arguments, table_options=table_options, process_group=dist.group.WORLD, **options)


def batches(sizes):
    """This rank's ids, and all ranks' joined in rank order."""
    ids = [torch.randint(20, (len(FEATURES), size, 3), device=DEVICE) for size in sizes]
    return list(ids[RANK]), list(torch.cat(ids, 1))


def assert_pieces(bank, whole):
    for name in SHAPES:
        assert_close(bank.weight(name), whole.weight(name)[bank.piece(name)[:2]])


def train_beside_ddp(shardings, fused):
    bank, whole = sharded_bank(shardings, fused=fused), make_bank(DEVICE, fused=fused)
    dense = nn.Linear(WIDTH, 3, device=DEVICE)
    dense_parts = dense, copy.deepcopy(dense)
    models = [DistributedDataParallel(Model(bank, dense)), Model(whole, dense_parts[1])]
    for _ in range(3):
        micro_batches, norms = [batches([4] * WORLD) for _ in range(1 if fused else 2)], []
        for side, (model, tables) in enumerate(zip(models, (bank, whole), strict=True)):
            for batch in micro_batches:
                model(batch[side]).backward()
            norms.append(nn.utils.clip_grad_norm_((model.parameters(), dense_parts[side].parameters())[fused], 0.01))
            tables.optimizer.step()
            torch.optim.SGD(model.parameters(), 0.5).step()
            model.zero_grad()
        assert_close(*norms)
    assert_pieces(bank, whole)
    assert_close(dense.weight, models[1].dense.weight)
    return bank, whole


def uneven_prepared_batches_with_two_lookups():
    rule = embank.Adagrad(0.1, eps=1e-3, gradient_scale=1)
    bank, whole = sharded_bank(["row", "column"], rule), make_bank(DEVICE, rule)
    for sizes in [5, *[0] * (WORLD - 1)], range(2, 2 + WORLD):
        own, joined = batches(sizes)
        prepared, first = bank.prepare(own), sum(sizes[:RANK])
        weights = [torch.ones(len(ids[0]), 3, device=DEVICE, requires_grad=True) for ids in (own, joined)]
        (bank(prepared) * bank(own, None, {"user": weights[0]})).sum().backward()
        (whole(joined) * whole(joined, None, {"user": weights[1]})).sum().backward()
        assert_close(weights[0].grad, weights[1].grad[first : first + sizes[RANK]])
    assert_pieces(bank, whole)


def checkpoints(bank, whole):
    bank.save(FOLDER / "sharded")
    resharded, single = sharded_bank(["column", "row"]), make_bank(DEVICE)
    for other in resharded, single:
        other.load(FOLDER / "sharded")
        assert_pieces(other, whole)
    resharded.load_state_dict(make_bank(DEVICE).state_dict())
    assert_pieces(resharded, make_bank(DEVICE))
    with pytest.raises(TypeError, match="sharded"):
        copy.deepcopy(bank)


def pieces_saved_under_another_plan():
    """As 0.1.0 saved them: a plain piece of each table, and of its optimizer state, from each rank."""
    for old, new in (["row", "column"], ["table", "replicated"]), (["table", "replicated"], ["column", "row"]):
        banks = [sharded_bank(shardings, embank.Adagrad(0.1)) for shardings in (old, new)]
        banks[0](batches([4] * WORLD)[0]).sum().backward()
        for source, target in banks, [bank.optimizer for bank in banks]:
            saved = [None] * WORLD
            own = tree_map(lambda v: v.to_local().cpu() if hasattr(v, "to_local") else v, source.state_dict())
            dist.all_gather_object(saved, own)
            target.load_state_dict(embank.join_pieces(saved, target.state_dict()))
            whole = [tree_leaves(side.full_state_dict()) for side in (source, target)]
            assert_close(*([value for value in values if torch.is_tensor(value)] for values in whole), rtol=0, atol=0)
    with pytest.raises(embank.EmbankError, match="do not make"):
        embank.join_pieces([{"x": torch.zeros(1, 1)}], {"x": banks[1].state_dict()[f"{next(iter(SHAPES))}.weight"]})


def pieces_that_a_release_saved(release):
    bank = embank.EmbeddingBank.from_config(release / "bank.json", DEVICE, process_group=dist.group.WORLD)
    saved = [torch.load(release / f"rank-{rank}-state.pt") for rank in range(2)]
    expected = embank.EmbeddingBank.from_checkpoint(release / "ranks-checkpoint", "cpu")
    for name, target, source in ("bank", bank, expected), ("optimizer", bank.optimizer, expected.optimizer):
        target.load_state_dict(embank.join_pieces([state[name] for state in saved], target.state_dict()))
        whole = [tree_leaves(side.full_state_dict()) for side in (source, target)]
        assert_close(*([value for value in values if torch.is_tensor(value)] for values in whole), rtol=0, atol=0)


def faults():
    bank, (own, _) = sharded_bank(["row", "table"]), batches([2] * WORLD)
    own[0][0, 0] = 99 if RANK == 1 else 0
    with pytest.raises(embank.BadBatchError, match="99"):
        bank(own).sum().backward()
        bank.check()
    assert_pieces(bank, make_bank(DEVICE))
    own, joined = batches([2] * WORLD)
    for call in bank, bank.prepare:
        with pytest.raises(TypeError if RANK == 1 else ValueError, match=r"has dtype torch\.float32"):
            call([ids.float() for ids in own] if RANK == 1 else own)
    assert_close(bank(own), make_bank(DEVICE)(joined)[2 * RANK : 2 * RANK + 2])
    with pytest.raises(ValueError, match="differ"):
        sharded_bank(["row", "row"], seed=RANK)


def a_lookup_that_cannot_grow_tries_again():
    """The library is made to find no memory, which it reports on every rank, until PyTorch's cache is emptied."""
    bank, whole = sharded_bank(["row", "table"]), make_bank(DEVICE)
    own, joined = batches([4] * WORLD)
    for name, look_up in ("embank_forward", bank), ("embank_prepare", lambda ids: bank(bank.prepare(ids))):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_abi.lib, name, lambda *arguments: _abi.OUT_OF_MEMORY)
            patch.setattr(torch.cuda, "empty_cache", patch.undo)
            assert_close(look_up(own), whole(joined)[4 * RANK : 4 * RANK + 4])


def a_stalled_rank():
    bank = make_bank(DEVICE, process_group=dist.new_group(), comm_timeout=2)
    if RANK == 0:
        with pytest.raises(embank.CommunicationError):
            bank(batches([2] * WORLD)[0])
        (FOLDER / "timed-out").touch()
    while not (FOLDER / "timed-out").exists():
        time.sleep(0.05)


faulthandler.enable()
os.environ["NCCL_HOSTID"] = f"rank-{RANK}"  # lets the ranks share one GPU
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
torch.manual_seed(0)
train_beside_ddp(["auto", "auto"], fused=True)
train_beside_ddp(["column", "replicated"], fused=False)
checkpoints(*train_beside_ddp(["table", "row"], fused=False))
uneven_prepared_batches_with_two_lookups()
pieces_saved_under_another_plan()
for release in sorted((Path(__file__).parents[1] / "released").glob("[0-9]*")):
    pieces_that_a_release_saved(release)
faults()
a_lookup_that_cannot_grow_tries_again()
for case in [*sharded_tools.CASES, *sharded_keys.CASES]:
    case(DEVICE, FOLDER)
if DEVICE == "cpu":
    a_stalled_rank()
dist.destroy_process_group()
(FOLDER / f"done-{RANK}").touch()
