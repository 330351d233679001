"""Keyed tables in a bank. The policy itself is tested in C, against a dictionary."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.checkpoint import checkpoint

import embank

EXTREMES = [-(2**63), 2**63 - 1, -1, 0, 2**32, 2**40]


def make_bank(device, fused=True, seed=3, dtype=torch.float32, optimizer=None, **keys):
    tables = [embank.Table("item", 2, 4, dtype=dtype, keys=embank.Keys(**keys)), embank.Table("plain", 5, 2)]
    return embank.EmbeddingBank(tables, optimizer=optimizer or embank.Adam(0.1), device=device, fused=fused, seed=seed)


def look_up(bank, ids):
    ids = torch.as_tensor(ids, device=bank.device)
    return bank({"item": ids, "plain": ids % 5})


def train(bank, steps):
    for step in steps:
        ids = torch.randint(step * 4, step * 4 + 24, (16,), generator=torch.Generator().manual_seed(step)) << 35
        look_up(bank, ids).square().sum().backward()
        bank.optimizer.step()
        bank.optimizer.zero_grad()


def assert_same(bank, other):
    for got, expected in (
        (bank.state_dict(), other.state_dict()),
        (bank.optimizer.state_dict()["state"]["item"], other.optimizer.state_dict()["state"]["item"]),
    ):
        assert list(got) == list(expected)
        assert [key for key in got if not torch.equal(got[key].cpu(), expected[key].cpu())] == []


def test_trains_as_pytorch_does_with_a_vocabulary(device, fused):
    bank = make_bank(device, fused, optimizer=embank.Adagrad(0.1, eps=1e-10))
    with torch.no_grad():
        module = torch.nn.Embedding.from_pretrained(look_up(bank, EXTREMES)[:, :4].clone(), freeze=False)
    assert bank.key_stats("item") == (0, 2, 0, 0, 0)
    assert 0 < module.weight.abs().max() <= 0.01
    optimizer = torch.optim.Adagrad(module.parameters(), 0.1)
    for words in [4, 1, 4], [0, 1, 2, 3, 5], [5, 5]:
        look_up(bank, [EXTREMES[word] for word in words])[:, :4].exp().sum().backward()
        module(torch.tensor(words, device=device)).exp().sum().backward()
        for each in bank.optimizer, optimizer:
            each.step()
            each.zero_grad()
    order = [4, 1, 0, 2, 3, 5]
    assert bank.keys("item").tolist() == [EXTREMES[word] for word in order]
    torch.testing.assert_close(bank.weight("item"), module.weight.detach()[order])


def test_a_write_to_the_copy_of_a_keyed_table_is_refused(device):
    bank = make_bank(device)
    train(bank, range(1))
    before = copy.deepcopy(bank)
    for frozen in False, True:
        bank.freeze("item", frozen)
        weight = bank.weight("item")
        for rows in weight, weight.data, weight.detach()[1:], bank.state("item")["exp_avg"]:
            for write in torch.Tensor.zero_, torch.nn.init.normal_, lambda rows: rows.__setitem__(0, 1):
                with torch.no_grad(), pytest.raises(embank.EmbankError, match=r"'item' is keyed.*bank\.insert"):
                    write(rows)
        assert not weight.clone().zero_().any()
    if device == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            weight.numpy()[0] = 1
    assert_same(bank, before)


def test_insert_and_remove(device):
    bank = make_bank(device, fused=False, max_rows=4)
    rows = torch.arange(12.0).view(3, 4)
    bank.insert("item", torch.tensor([2**63 + 5, 7, 9], dtype=torch.uint64), rows)
    output = look_up(bank, [9, 5 - 2**63])
    assert torch.equal(output[:, :4].cpu(), rows[[2, 0]])
    output.sum().backward()
    with pytest.raises(embank.EmbankError, match="pending"):
        bank.remove("item", [7])
    bank.zero_grad()
    bank.remove("item", {2**63 + 5, 1234})
    bank.remove("item", torch.tensor([1, 2]).numpy()[::-1])
    assert bank.keys("item").tolist() == [9, 7]
    for ids, given, error in (
        ([1, 2, 3], rows, "max_rows"),
        ([1, 1, 7], rows, "twice"),
        ([1], rows, "shape"),
        ([1.0], rows[:1], "dtype"),
        ([2**64], rows[:1], "64 bits"),
        ([1], rows[:1] / 0, "finite"),
    ):
        with pytest.raises((ValueError, TypeError), match=error):
            bank.insert("item", ids, given)
    assert torch.equal(bank.weight("item").cpu(), rows[[2, 1]])
    with pytest.raises(embank.BadBatchError, match="max_rows"):
        look_up(bank, [1, 2, 3])
        bank.check()
    bank.reset_parameters()
    assert bank.key_stats("item").rows == 0


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "to", "state_dict", "optimizer first"])
def test_a_resumed_bank_goes_on_to_the_bit(device, way):
    options = {"dtype": torch.bfloat16, "max_rows": 20, "admit_after": 2, "sketch_size": 512, "evict": "lfu"}
    bank = make_bank(device, seed=2**63 + 1, **options)
    train(bank, range(8))
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps(bank))
    elif way == "deepcopy":
        resumed = copy.deepcopy(bank)
    elif way == "to":
        resumed = copy.deepcopy(bank).to("cpu").to(device)
    else:
        resumed = make_bank(device, **options)
        train(resumed, range(5, 7))
        loads = [(resumed, bank), (resumed.optimizer, bank.optimizer)]
        for target, source in loads if way == "state_dict" else reversed(loads):
            target.load_state_dict(through_a_file(source.state_dict()))
    for each in bank, resumed:
        train(each, range(8, 14))
    assert bank.key_stats("item").evicted > 10
    assert_same(resumed, bank)


def test_a_state_dict_that_does_not_fit_loads_nothing(device):
    bank = make_bank(device)
    train(bank, range(2))
    before, state = copy.deepcopy(bank), bank.state_dict()
    for key, value, error in (
        ("item.keys", torch.zeros_like(state["item.keys"]), "repeat"),
        ("item.weight", state["item.weight"][1:], "size mismatch"),
        ("plain.weight", torch.zeros(1, 1), "size mismatch"),
    ):
        with pytest.raises(RuntimeError, match=error):
            bank.load_state_dict({**state, "item.keys": state["item.keys"] + 1, key: value})
    assert_same(bank, before)
    bank.load_state_dict({"item.keys": torch.tensor([5]), "item.weight": torch.ones(1, 4)}, strict=False)
    assert look_up(bank, [5])[0, :4].tolist() == [1] * 4


def nested(function, reentrant_outside, reentrant_inside):
    def inner(x):
        return checkpoint(function, x, use_reentrant=reentrant_inside).exp()

    return lambda x: checkpoint(inner, x, use_reentrant=reentrant_outside).log()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_batch_counts_once_under_activation_checkpointing(device):
    def on_cpu(function, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return function(x)

    def compiled(function, x):
        return torch.compile(lambda x: checkpoint(function, x, use_reentrant=False), backend="aot_eager")(x)

    ways = [lambda f, x, r=r: checkpoint(f, x, use_reentrant=r) for r in (True, False)]
    ways += [lambda f, x, r=r, s=s: nested(f, r, s)(x) for r in (True, False) for s in (True, False)]
    ids = torch.tensor([7, 8, 7], device=device)
    for way in [*ways, on_cpu, compiled]:
        bank = make_bank(device, optimizer=embank.SGD(1), admit_after=2, sketch_size=512)
        scale = torch.ones((), device=device, requires_grad=True)
        way(lambda x, bank=bank: (bank({"item": ids}, features=["item"]) * x).sum(), scale).backward()
        assert bank.keys("item").tolist() == [7]
        torch.testing.assert_close(bank.weight("item").cpu(), torch.full((1, 4), -2.0), atol=0.011, rtol=0)


def recomputed(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


def with_copies_saved(function, *arguments):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return function(*arguments)


def compiled_and_recomputed(function, *arguments):
    return torch.compile(lambda *given: recomputed(function, *given), backend="aot_eager")(*arguments)


def tower_losses(bank, way, batches):
    def tower(ids):
        return (bank({"item": ids}, features=["item"]) + 1).square().sum()

    return [way(tower, torch.tensor(ids, device=bank.device)) for ids in batches]


def test_a_repeated_lookup_trains_no_id_that_a_later_one_admitted(device, fused):
    def trained(way):
        bank = make_bank(device, fused, optimizer=embank.Adagrad(0.1), admit_after=2, sketch_size=512)
        for batches in ([[7, 8, 8], [7, 9]], [[9, 5], [6], [5, 6, 7]]):
            loss = sum(tower_losses(bank, way, batches))
            torch.autograd.grad(loss, list(bank.parameters()), retain_graph=True)
            loss.backward()
            bank.optimizer.step()
            bank.optimizer.zero_grad()
        return bank

    plain = trained(lambda function, ids: function(ids))
    assert plain.keys("item").tolist() == [8, 7, 9, 5, 6]
    for way in (recomputed, with_copies_saved, lambda function, ids: recomputed(recomputed, function, ids)):
        assert_same(trained(way), plain)


@pytest.mark.parametrize(("way", "unseen"), [(recomputed, "zeros"), (compiled_and_recomputed, "init")])
def test_a_repeat_that_cannot_match_its_first_lookup_is_refused(device, way, unseen):
    bank = make_bank(device, admit_after=2, sketch_size=512, unseen=unseen)
    for backward_of in (sum, lambda losses: losses[0]):
        loss = backward_of(tower_losses(bank, way, [[7, 8], [7, 9]]))
        before = bank.weight("item").detach()
        with pytest.raises(embank.EmbankError, match=r"'item' .*admitted.*move the lookups out"):
            loss.backward()
        assert torch.equal(bank.weight("item"), before)
    for _ in range(2):  # one lookup for each backward trains, even after lookups that had none
        before = bank.weight("item").detach()
        tower_losses(bank, way, [[7, 8]])[0].backward()
        assert not torch.equal(bank.weight("item"), before)


def reentrant(function, *arguments):
    return checkpoint(
        lambda _, *given: function(*given), torch.ones(1).requires_grad_(), *arguments, use_reentrant=True
    )


def directly(function, *arguments):
    return function(*arguments)


def twice_reentrant(function, *arguments):
    return reentrant(lambda *given: reentrant(function, *given), *arguments)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoints_count_in_order_or_are_refused(device):
    def losses(bank, ways):
        return [tower_losses(bank, way, [ids])[0] for way, ids in zip(ways, [[7, 8, 8], [7, 9]], strict=True)]

    def trained(ways, backward):
        bank = make_bank(device, fused=False, optimizer=embank.Adagrad(0.1), admit_after=2, sketch_size=512)
        for _ in range(2):
            backward(losses(bank, ways))
            bank.optimizer.step()
            bank.optimizer.zero_grad()
        return bank

    def at_once(losses):
        sum(losses).backward()

    def in_turn(losses):
        for loss in losses:
            loss.backward()

    plain = trained([directly] * 2, at_once)
    for way in reentrant, twice_reentrant:
        assert_same(trained([directly, way], at_once), plain)
        assert_same(trained([way, way], in_turn), plain)
        for later in directly, reentrant, twice_reentrant:
            with pytest.raises(embank.EmbankError, match=r"'item' in backward.*use_reentrant=False"):
                trained([way, later], at_once)
        with pytest.raises(embank.EmbankError, match="for a second time"):
            trained([directly, way], lambda losses: [sum(losses).backward(retain_graph=True) for _ in range(2)])


@pytest.mark.parametrize("keys", [{"unseen": "zeros"}, {"max_rows": 2, "evict": "lru"}])
def test_a_repeated_evaluation_reads_the_same_rows_or_is_refused(device, keys):
    def gradient(program, way):
        bank = make_bank(device, **keys)
        look_up(bank, [1, 2]).sum().backward()
        scale, ids = torch.ones((), device=device, requires_grad=True), torch.tensor([3, 4], device=device)

        def read(scale):
            with torch.no_grad():
                rows = bank({"item": ids - 2 * ("evict" in keys)}, features=["item"])
            return (rows * scale).square().sum()

        program(way, read, lambda: look_up(bank, ids).sum(), scale).backward()
        return scale.grad

    def train_and_read(way, read, trains, scale):
        return trains() + way(read, scale)

    def both_inside(way, read, trains, scale):
        return way(lambda scale: trains() + read(scale), scale)

    for program in train_and_read, both_inside:
        assert gradient(program, recomputed) == gradient(program, directly)
    for program in (
        lambda way, read, trains, scale: way(read, scale) + trains(),
        lambda way, read, trains, scale: way(lambda scale: read(scale) + trains() + read(scale), scale),
    ):
        with pytest.raises(embank.EmbankError, match="repeats a lookup of table 'item'"):
            gradient(program, recomputed)


def test_only_training_stores_ids(device):
    bank = make_bank(device, unseen="zeros")
    with torch.inference_mode():
        assert not look_up(bank, [1, 2])[:, :4].any()
    ids = torch.tensor([3], device=device)
    prepared = bank.prepare({"item": ids, "plain": ids})
    bank.freeze("item")
    look_up(bank, [4]).sum().backward()
    bank.freeze("item", False)
    assert bank.key_stats("item").rows == 0
    assert bank(prepared)[:, :4].all()
    assert bank.keys("item").tolist() == [3]


def test_padding_is_an_id_that_reads_zeros(device):
    table = embank.Table("item", 0, 4, keys=embank.Keys())
    bank = embank.EmbeddingBank([table], [embank.Feature("item", "item", "none", -(2**63))], device=device)
    output = bank({"item": torch.tensor([-1, -(2**63)], device=device)})
    output.sum().backward()
    assert output[0].all()
    assert not output[1].any()
    assert bank.keys("item").tolist() == [-1]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_needs_fixed_rows_is_refused_by_name(tmp_path):
    bank = make_bank("cpu")
    train(bank, range(1))
    for call in bank.to_modules, lambda: bank.all_rows("item"), lambda: bank.load_weights(tmp_path / "any"):
        with pytest.raises(embank.EmbankError, match="'item' is keyed"):
            call()
    if torch.__version__ >= "2.7":  # 2.6 has no no_dist
        with pytest.raises(dcp.CheckpointException, match="'item' is keyed"):
            dcp.save(bank.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(ValueError, match="'plain' is not keyed"):
        bank.keys("plain")
    assert torch.equal(bank.full_state_dict()["item.keys"], bank.keys("item"))


def test_the_host_runs_ahead_of_a_growing_table(gpu):
    bank = make_bank(gpu)
    batches = [torch.arange(1000, device=gpu) + 1000 * step for step in range(12)]
    for ids in batches[:2]:
        look_up(bank, ids).sum().backward()
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.Event()
    busy.record()
    for ids in batches[2:]:
        look_up(bank, ids).sum().backward()
    assert not busy.query()
    assert torch.equal(bank.keys("item"), torch.cat(batches))


def test_the_host_stays_a_step_ahead_where_room_for_many_batches_costs_too_much(gpu):
    count, dim = 16, 1024
    tables = [embank.Table(f"t{table}", 1, dim, keys=embank.Keys()) for table in range(count)]
    bank = embank.EmbeddingBank(tables, device=gpu)
    # Two whole batches for each table take half of what a growth may, and eight take twice that.
    length = torch.cuda.mem_get_info(gpu)[0] // 16 // 4 // (count * dim * 4) // count
    ids, offsets = torch.arange(count * length, device=gpu), torch.arange(count + 1, device=gpu) * length
    for table, own in zip(tables, ids.split(length), strict=True):
        bank.insert(table.name, own, torch.zeros(length, dim))

    def is_ahead_after(steps):
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        busy = torch.cuda.Event()
        busy.record()
        for _ in range(steps):
            bank(ids, offsets.clone()).sum().backward()
        return not busy.query()

    is_ahead_after(2)  # the tables grow
    assert is_ahead_after(2)
    assert not is_ahead_after(4)
    stats = bank.key_stats("t3")
    assert stats.rows == length
    assert stats.capacity < 4 * len(ids)
    bank.check()


def test_offsets_that_come_again_tell_each_table_its_share(gpu):
    tables = [embank.Table(name, 1, 4, keys=embank.Keys()) for name in "ab"]
    bank = embank.EmbeddingBank(tables, device=gpu)
    offsets, id_counts = torch.tensor([0, 1, 1000], device=gpu), bank._trainer.tables.id_counts
    for step in range(4):
        bank(torch.arange(1000, device=gpu) + 1000 * step, offsets).sum().backward()
        bank.check()
    assert list(id_counts.of(offsets, 2)) == [1, 999]
    offsets[1] = 999
    assert id_counts.of(offsets, 2) is None
    assert [bank.key_stats(name).rows for name in "ab"] == [4, 3996]


def test_a_graph_admits_ids(gpu):
    bank, eager = make_bank(gpu), make_bank(gpu)
    ids = torch.arange(64, device=gpu)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        look_up(bank, ids).sum().backward()
    torch.cuda.current_stream().wait_stream(stream)
    look_up(eager, ids).sum().backward()
    with torch.cuda.graph(graph):
        look_up(bank, ids).sum().backward()
    bank.reserve_keys("item", 1_000_000)
    for _ in range(3):
        ids += 40
        graph.replay()
        look_up(eager, ids).sum().backward()
    assert bank.key_stats("item").rows == 184
    assert_same(bank, eager)
