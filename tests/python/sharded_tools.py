"""A sharded bank among PyTorch's tools. Each function is one case, which every rank of sharded_job.py runs."""

import copy
import io
import signal
import time
from datetime import timedelta

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import embank
from embank import EmbankError
from twins import WIDTH, Model, make_bank

SHARDINGS = ["row", "column", "table", "replicated"]


def bank_of_all_shardings(device, shardings=SHARDINGS, rule=None, **options):
    tables = [
        embank.Table(name, 5, 9, sharding=sharding, placement="cached" if name == "a" else "device")
        for name, sharding in zip("abcd", shardings, strict=True)
    ]
    options = {"process_group": dist.group.WORLD} | options
    return embank.EmbeddingBank(tables, optimizer=rule or embank.Adam(0.1), device=device, **options)


def step(bank):
    bank([torch.tensor([0, 4, dist.get_rank()], device=bank.device)] * 4).square().sum().backward()


def state_of(bank):
    return {"bank": bank.state_dict(), "optimizer": bank.optimizer.state_dict()}


def load_state(bank, state):
    bank.load_state_dict(state["bank"])
    bank.optimizer.load_state_dict(state["optimizer"])


def full_state_of(bank):
    return {"bank": bank.full_state_dict(), "optimizer": bank.optimizer.full_state_dict()}


def assert_same_state(bank, other):
    ours, theirs = full_state_of(bank), full_state_of(other)
    assert ours["optimizer"].pop("param_groups") == theirs["optimizer"].pop("param_groups")
    assert_close(ours, theirs, rtol=0, atol=0)


def distributed_checkpoints(device, folder):
    # Saving in the background needs a group that carries the CPU's tensors, and 2.7 stages whole tensors only.
    in_background = device == "cpu" and not torch.__version__.startswith("2.7.")
    for rule, shardings in (embank.Adam(0.1), SHARDINGS), (embank.RowwiseAdagrad(), ["row", "table"] * 2):
        folder = folder / rule.kind
        bank = bank_of_all_shardings(device, shardings, rule)
        step(bank)
        dcp.save(state_of(bank), checkpoint_id=folder / "now")
        if in_background:
            dcp.async_save(state_of(bank), checkpoint_id=folder / "later").result()
        for name, group in ("later" if in_background else "now", dist.group.WORLD), ("now", None):
            other = bank_of_all_shardings(device, shardings[::-1], rule, process_group=group)
            state = state_of(other)
            dcp.load(state, checkpoint_id=folder / name)
            load_state(other, state)
            assert_same_state(other, bank)


def values_of_a_state_dict(device, _):
    bank = bank_of_all_shardings(device)
    step(bank)
    state, whole = state_of(bank), bank.full_state_dict()
    for name, value in zip("abcd", state["bank"].values(), strict=True):
        assert value.shape == (5, 9)
        assert type(value.to_local()) is torch.Tensor
        assert torch.equal(value.to_local().cpu().flatten(), whole[f"{name}.weight"][bank.piece(name)[:2]].flatten())
        writers = lambda value: torch.save(value, io.BytesIO()), lambda value: safetensors.torch.save({"t": value})
        for use in *writers, lambda value: value * 2, torch.sum:
            with pytest.raises(EmbankError, match=r"full_state_dict.*bank\.save"):
                use(value)
    with pytest.raises(EmbankError, match="full_state_dict"):
        torch.save(state["optimizer"], io.BytesIO())
    for change in torch.Tensor.clone, lambda value: value.detach().to("cpu", torch.float64), lambda v: v.to_local():
        other = bank_of_all_shardings(device)
        load_state(other, copy.deepcopy(state) | {"bank": {key: change(v) for key, v in state["bank"].items()}})
        assert_same_state(other, bank)
    other = bank_of_all_shardings(device, SHARDINGS[::-1])
    with pytest.raises(RuntimeError, match="size mismatch"):
        other.load_state_dict(state["bank"])
    load_state(other, full_state_of(bank))
    assert_same_state(other, bank)
    assert_close(dict(bank.to_modules().state_dict()), whole, check_device=False)


def ranks_with_their_own_random_numbers(device, _):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        modules, drawn = [nn.EmbeddingBag(rows, 4) for rows in (3, 3000)], make_bank("cpu", seed=None)
        torch.manual_seed(dist.get_rank())
        own = [nn.EmbeddingBag(rows, 4) for rows in (3, 3000)]
        bank = make_bank(device, seed=None, process_group=dist.group.WORLD)
    assert bank.config["seed"] == drawn.config["seed"]
    bank = embank.EmbeddingBank.from_modules(own, device=device, process_group=dist.group.WORLD)
    assert_close(list(bank.full_state_dict().values()), [module.weight for module in modules])
    with pytest.raises(EmbankError, match="init="):
        nn.init.normal_(bank.weight("1"))


def writes_on_some_ranks(device, _):
    bank, is_last = bank_of_all_shardings(device), dist.get_rank() == dist.get_world_size() - 1
    bank.weight("d").clamp_(max=0)
    step(bank)
    state = bank.full_state_dict()
    for write, message in (
        (lambda: bank.weight("d")[2].fill_(7), "'d' is replicated"),
        (lambda: bank.load_state_dict(state), "only some ranks"),
    ):
        if is_last:
            write()
        with pytest.raises(EmbankError, match=message):
            step(bank)
        if not is_last:
            write()
        step(bank)


def a_bank_that_is_not_sharded(device, _):
    ids = [torch.tensor([dist.get_rank()], device=device)] * 3
    bank = make_bank(device, seed=dist.get_rank())
    model = DistributedDataParallel(Model(bank, nn.Linear(WIDTH, 3, device=device)))
    with pytest.raises(EmbankError, match="process_group="):
        model(ids)
    bank.freeze()
    for _ in range(2):
        model(ids).backward()
    assert_close(bank.state_dict(), make_bank(device).state_dict())
    bank.freeze("item", False)
    with pytest.raises(EmbankError, match="process_group="):
        model(ids)
    bank(ids).sum().backward()
    with pytest.raises(EmbankError, match="process_group="):
        dist.all_reduce(bank.anchor.grad)


def gradients_summed_by_hand(device, _):
    ids = [torch.tensor([0], device=device)]
    table = embank.Table("t", 4, 2, init={"constant": 0})
    for fused, scale in (True, None), (True, 1), (False, None):
        rule = embank.SGD(1, gradient_scale=scale)
        bank = embank.EmbeddingBank([table], optimizer=rule, device=device, fused=fused, process_group=dist.group.WORLD)
        bank(ids).sum().backward()
        if fused and scale is None:
            dist.all_reduce(bank.anchor.grad, dist.ReduceOp.MAX)
            with pytest.raises(EmbankError, match="gradient_scale=1"):
                dist.all_reduce(bank.anchor.grad)
        else:
            dist.all_reduce(bank.anchor.grad)
            bank.optimizer.step()
            assert bank.full_state_dict()["t.weight"][0, 0].item() == pytest.approx(-dist.get_world_size())


class Branching(nn.Module):
    """The large layer fills a bucket of its own, which a rank that skips the branch reduces sooner."""

    def __init__(self, bank):
        super().__init__()
        self.bank = bank
        self.first, self.side, self.top = nn.Linear(4, 100_000, bias=False), nn.Linear(4, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, takes_the_branch):
        ones = self.top.weight.new_ones(1, 4)
        dense = self.first(ones)[:, :WIDTH] + (self.side(ones) if takes_the_branch else 0)
        return self.top(self.bank([ones[0, :1].long()] * 3) + dense).sum()


def a_branch_that_one_rank_skips(device, _):
    bank = make_bank(device, embank.SGD(1), [{"sharding": "row"}] * 2, process_group=dist.group.WORLD, fused=False)
    model = DistributedDataParallel(Branching(bank).to(device), find_unused_parameters=True)
    for _ in range(3):
        model(dist.get_rank() == 0).backward()
        bank.optimizer.step()
    expected = make_bank("cpu").weight("user")[1] - 3 * model.module.top.weight[0, :8].detach().cpu()
    assert_close(bank.full_state_dict()["user.weight"][1], expected)


def a_group_with_a_shorter_time_out(device, _):
    bank = make_bank(device, process_group=dist.new_group(timeout=timedelta(seconds=1.5)), comm_timeout=60)
    time.sleep(2 * dist.get_rank())
    assert bank([torch.tensor([1], device=device)] * 3).shape == (1, WIDTH)


def signals_during_collectives(device, _):
    """The handler raises only once the library has been entered, where every rank finishes what it has begun."""
    bank, ids = bank_of_all_shardings(device), [torch.tensor([0, 4], device=device)] * 4
    expected = bank(ids)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    dist.barrier()
    if dist.get_rank() == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            bank(ids)
    else:
        time.sleep(0.8)
        assert torch.equal(bank(ids), expected)
    signal.signal(signal.SIGALRM, previous)
    assert torch.equal(bank(ids), expected)


def results_of_collectives_as_ids(device, _):
    bank, other = make_bank(device), make_bank(device)
    batch = torch.arange(3, device=device), torch.arange(4, device=device), torch.rand(3, device=device)
    gradient = torch.rand(1, WIDTH, device=device)
    *wrapped, wrapped_gradient = (functional_collectives.broadcast(x, 0, dist.group.WORLD) for x in (*batch, gradient))
    bank(*wrapped).backward(wrapped_gradient)
    other(*(tensor.clone() for tensor in wrapped)).backward(wrapped_gradient.clone())
    assert_close(bank.state_dict(), other.state_dict())


def tools_under_fsdp(device, _):
    if device == "cpu" and torch.__version__ < "2.9":
        return  # there fully_shard fails on any model, or sums the gradients that it should average
    mesh, world = init_device_mesh(device, (dist.get_world_size(),)), dist.group.WORLD
    ids = [torch.tensor([dist.get_rank(), 7], device=device)] * 3

    def model_of(**options):
        torch.manual_seed(0)
        return Model(make_bank(device, embank.SGD(1), **options), nn.Linear(WIDTH, 3, device=device))

    sharded, replicated = (model_of(process_group=world, fused=False) for _ in range(2))
    norms = []
    for model, bank in (fully_shard(sharded, mesh=mesh), sharded.sparse), (DistributedDataParallel(replicated), None):
        joint = embank.JointOptimizer(torch.optim.SGD(model.parameters(), 1), (bank or replicated.sparse).optimizer)
        for number in range(4):
            model(ids).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01))
            if number % 2:
                joint.step()
                joint.zero_grad()
    assert_close([norm.full_tensor() for norm in norms[:4]], norms[4:])
    assert_close(sharded.sparse.full_state_dict(), replicated.sparse.full_state_dict())

    for options, tool, message in (
        ({"process_group": world}, nn.utils.clip_grad_norm_, "fused=False"),
        ({"process_group": world, "fused": False}, nn.utils.clip_grad_value_, "max_gradient"),
        ({}, None, "process_group="),
    ):
        model = fully_shard(model_of(**options), mesh=mesh)
        with pytest.raises(EmbankError, match=message):
            model(ids).backward()
            tool(model.parameters(), 0.01)


CASES = [
    distributed_checkpoints,
    values_of_a_state_dict,
    ranks_with_their_own_random_numbers,
    writes_on_some_ranks,
    a_bank_that_is_not_sharded,
    gradients_summed_by_hand,
    a_branch_that_one_rank_skips,
    a_group_with_a_shorter_time_out,
    signals_during_collectives,
    results_of_collectives_as_ids,
    tools_under_fsdp,
]
