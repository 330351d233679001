"""One rank of test_two_ranks_train_as_one, started by torchrun with a device and a scratch folder."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models import bag_configs, dlrm, make_batch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import embank
from embank.torchrec import convert

DEVICE, FOLDER = sys.argv[1:]
os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"  # lets the ranks share one GPU
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
RANK, WORLD, META = dist.get_rank(), dist.group.WORLD, torch.device("meta")
RULE = embank.Adagrad(0.1, eps=1e-3)
SHARDINGS = {"users": {"sharding": "row"}, "movies": {"sharding": "column"}, "tags": {"sharding": "replicated"}}


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def whole_state(model):
    prefix = "sparse_arch.embedding_bag_collection.embedding_bags."
    return model.state_dict() | model.sparse_arch.embedding_bag_collection.bank.full_state_dict(prefix)


def a_large_table_is_never_whole():
    config = EmbeddingBagConfig(name="t", num_embeddings=1 << 20, embedding_dim=64)
    before, collection = peak_bytes(), EmbeddingBagCollection([config], device=META)
    converted = convert(collection, process_group=WORLD, tables={"t": {"sharding": "row"}})
    assert converted.bank.weight("t").shape == (1 << 19, 64)
    assert peak_bytes() - before < 0.75 * (4 << 26)
    with pytest.raises(embank.InvalidArgumentError, match="init_fn"):
        convert(EmbeddingBagCollection(bag_configs(init_fn=torch.zero_), device=META), process_group=WORLD)


def trains_as_on_one_rank(made_on):
    torch.manual_seed(0)
    original = dlrm(made_on)
    single = convert(copy.deepcopy(original), RULE, DEVICE, seed=1).to(DEVICE)
    sharded = convert(original, RULE, DEVICE, process_group=WORLD, tables=SHARDINGS, seed=1).to(DEVICE)
    wrapped, initial = DistributedDataParallel(sharded), copy.deepcopy(single.state_dict())
    for _ in range(3):
        batches = [(torch.rand(5, 3).to(DEVICE), make_batch(device=DEVICE)) for _ in range(2)]
        wrapped(*batches[RANK]).sin().mean().backward()
        torch.cat([single(*batch) for batch in batches]).sin().mean().backward()
        for model in sharded, single:
            torch.optim.SGD(model.parameters(), 0.5).step()
            model.zero_grad()
    assert_close(whole_state(sharded), single.state_dict(), check_device=False)
    assert not any(torch.equal(value, initial[key]) for key, value in single.state_dict().items())


if DEVICE == "cpu":
    a_large_table_is_never_whole()
trains_as_on_one_rank(None)
trains_as_on_one_rank(META)
dist.destroy_process_group()
Path(FOLDER, f"done-{RANK}").touch()
