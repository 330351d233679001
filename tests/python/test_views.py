"""Views of tables, the values of a state_dict, and all_rows."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.checkpoint import staging
from torch.testing import assert_close

import embank
from twins import counting_bank, look_up, make_bank, rows_of


def accumulated(view):
    penalty = view.new_zeros(())
    penalty += view.norm()
    return penalty


@pytest.mark.parametrize(
    "use",
    [
        lambda view, rows: rows.sum() + view.square().sum(),
        lambda view, rows: rows.sum() + 0.1 * accumulated(view),
        lambda view, rows: (rows @ view.T).sum(),
        lambda view, rows: nn.functional.linear(rows, view[2:5].contiguous()).sum(),
        lambda view, rows: (rows * view[torch.tensor([1])]).sum(),
        lambda view, rows: view.norm(),
    ],
)
def test_a_view_stays_out_of_a_loss(device, use):
    bank = counting_bank(device, embank.SGD(1), fused=False)
    with pytest.raises(embank.EmbankError, match=r"all_rows.*detach"):
        use(bank.weight("t"), look_up(bank, 0)).backward()
    for constant in bank.weight("t").detach(), bank.weight("t").data, bank.state_dict()["t.weight"]:
        (use(constant, look_up(bank, 0)) + look_up(bank, 0).sum()).backward()
    bank.freeze("t")
    (use(bank.weight("t"), look_up(bank, 0)) + look_up(bank, 0).sum()).backward()


def test_what_leaves_a_view_is_plain(device):
    bank = counting_bank(device)
    view, module = bank.weight("t"), nn.Embedding(8, 4, device=device)
    with torch.no_grad():
        doubled = view * 2
    copies = [view.clone(), copy.deepcopy(view), pickle.loads(pickle.dumps(view)), view.sum().detach(), view > 0]
    assert {type(each) for each in [*copies, doubled, torch.zeros_like(view)]} == {torch.Tensor}
    assert (repr(view[0]), f"{view.mean():.1f}") == (repr(view[0].clone()), "4.5")
    assert view.cpu().numpy()[7, 0] == 8
    assert module.weight.to(view).requires_grad
    view.copy_(module.weight)
    assert not view.requires_grad
    assert_close(bank.weight("t"), module.weight)
    with pytest.raises(embank.EmbankError, match="copy_"):
        view.data = doubled
    view.data *= 2
    assert_close(bank.weight("t"), 2 * module.weight)


def test_a_table_is_not_frozen_or_replaced_through_its_view():
    bank = counting_bank("cpu")
    with pytest.raises(embank.EmbankError, match="freeze"):
        bank.weight("t").requires_grad = False
    with pytest.raises(embank.EmbankError, match="copy_"):
        bank.t.weight = nn.Parameter(torch.ones(8, 4))
    bank.freeze("t")
    bank.weight("t").requires_grad_(False)
    with pytest.raises(embank.EmbankError, match="freeze"):
        bank.weight("t").requires_grad_()


def test_the_rows_of_a_keyed_table_stay_out_of_a_loss(device):
    bank = embank.EmbeddingBank([embank.Table("t", 8, 4, keys=embank.Keys())], device=device)
    rows = look_up(bank, 5)
    with pytest.raises(embank.EmbankError, match="detach"):
        rows @ bank.weight("t").T
    assert (rows @ bank.weight("t").detach().T).shape == (1, 1)


def test_autograd_sees_an_update_as_a_write(device, fused):
    bank = counting_bank(device, embank.SGD(1), fused=fused)
    query, ids = torch.ones(4, device=device, requires_grad=True), torch.tensor([0], device=device)

    def update():
        look_up(bank, 0).sum().backward()
        bank.optimizer.step()

    for change in update, lambda: bank.weight("t").mul_(2), bank.reset_parameters:
        losses = (bank.weight("t").detach() @ query)[0], bank([ids], None, [query[:1]]).sum()
        change()
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert query.grad is None


@pytest.mark.parametrize("placement", ["cached", "host"])
def test_a_view_of_a_cached_table_is_always_current(device, placement):
    table = embank.Table("t", 8, 4, placement=placement, cache_rows=4 * (placement == "cached"), init={"constant": 0})
    bank = embank.EmbeddingBank([table], optimizer=embank.Adagrad(1, eps=0), device=device)
    view, state = bank.weight("t"), bank.state("t")["sum"]
    row, saved = view[5], bank.state_dict()["t.weight"]
    reads = [lambda: row[0], lambda: pickle.loads(pickle.dumps(saved))[5, 0], lambda: torch.cat([saved])[5, 0]]
    for read in reads:
        row.fill_(10)
        state.zero_()
        assert look_up(bank, 5).tolist() == [[10] * 4]
        look_up(bank, 5).sum().backward()
        assert read() == 9


def test_the_rowwise_state_of_a_cached_table_stays_on_the_device(device):
    table = embank.Table("t", 8, 4, placement="cached", cache_rows=4)
    bank = embank.EmbeddingBank([table], optimizer=embank.RowwiseAdagrad(), device=device)
    look_up(bank, 1).sum().backward()
    assert (bank.weight("t").device.type, bank.state("t")["sum"].device.type) == ("cpu", device)
    assert pickle.loads(pickle.dumps(bank)).state("t")["sum"].tolist() == [0, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("dim", [1, 10])
def test_safetensors_takes_padded_tables(device, dim, tmp_path):
    saved, bank = (embank.EmbeddingBank([embank.Table("t", 5, dim)], device=device) for _ in range(2))
    safetensors.torch.save_model(saved, tmp_path / "model.safetensors")
    safetensors.torch.load_model(bank, tmp_path / "model.safetensors")
    assert torch.equal(bank.weight("t"), saved.weight("t"))
    bank.state_dict()["t.weight"].zero_()
    assert not bank.weight("t").any()


@pytest.mark.skipif(not hasattr(staging, "DefaultStager"), reason="this PyTorch has no DefaultStager")
def test_a_save_in_the_background_copies_only_the_rows(device):
    bank = make_bank(device)
    staged = staging.DefaultStager(staging.StagingOptions(False, False, False, False)).stage(bank.state_dict())
    assert_close(staged, bank.full_state_dict())
    assert [value.origin for value in staged.values()] == [None, None]


def test_full_state_dict_is_a_copy_on_the_cpu(device):
    bank = make_bank(device)
    state = bank.full_state_dict()
    assert_close(state, dict(bank.state_dict()), check_device=False)
    assert all(type(value) is torch.Tensor and value.is_cpu and value.is_contiguous() for value in state.values())
    bank.weight("user").zero_()
    assert state["user.weight"].all()


@pytest.mark.parametrize("pooling", ["none", "sum", "max"])
def test_a_tied_softmax_trains_as_in_pytorch(device, fused, pooling):
    options = {"padding_idx": 0, "max_norm": 1.0, "device": device}
    module = nn.Embedding(9, 5, **options) if pooling == "none" else nn.EmbeddingBag(9, 5, mode=pooling, **options)
    bank = embank.EmbeddingBank.from_modules({"t": module}, optimizer=embank.Adagrad(0.1, eps=1e-3), fused=fused)
    optimizer = torch.optim.Adagrad(module.parameters(), 0.1, eps=1e-3)
    ids, labels = torch.tensor([3, 0, 4], device=device), torch.tensor([1, 2, 8], device=device)
    for _ in range(3):
        for rows, table in (bank([ids]), bank.all_rows("t")), (module(ids[:, None]).view(3, 5), module.weight):
            nn.functional.cross_entropy(rows @ table.T, labels).backward()
        for each in optimizer, bank.optimizer:
            each.step()
            each.zero_grad()
    assert_close(bank.weight("t"), module.weight)


def test_a_fault_is_reported_by_whatever_comes_next(gpu):
    bank = counting_bank(gpu)
    for call in bank.state_dict, bank.optimizer.state_dict, bank.to_modules, lambda: copy.deepcopy(bank):
        torch.cuda._sleep(10**8)
        with torch.no_grad():
            assert look_up(bank, 0, 99).isnan().any(1).tolist() == [False, True]
        with pytest.raises(embank.BadBatchError, match="99"):
            call()
    assert rows_of(bank) == [1, 2, 3, 4, 5, 6, 7, 8]


def test_stepping_or_clipping_a_view_is_refused(device, fused):
    bank = counting_bank(device, fused=fused)
    view = bank.weight("t")
    optimizer = torch.optim.SGD([view], 1)
    look_up(bank, 0).sum().backward()
    for each in optimizer, torch.optim.Adam([view]):
        with pytest.raises(embank.EmbankError, match="optimizer="):
            each.step()
    for clip in torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_:
        with pytest.raises(embank.EmbankError, match=r"bank\.parameters"):
            clip([view], 0.5)
    assert torch.compile(lambda rows: rows.detach() * 2, backend="eager")(view)[7, 0] == 16
    assert view.grad is None
    bank.freeze()
    optimizer.step()
    view.grad = torch.ones_like(view)
    optimizer.step()
    assert rows_of(bank)[7] == 7
