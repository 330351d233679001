"""Real training loops, each run on a bank and on plain PyTorch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embank
from twins import assert_same_bits, assert_twins, counting_bank, make_bank, make_batch, make_twins, train


def run_both(device, fused, loop, steps=4, **tolerance):
    twins = make_twins(device, fused)
    batches = [make_batch(device, size=3 + 4 * step) for step in range(steps)]
    for trainee in twins:
        loop(trainee, batches)
    assert_twins(*twins, **tolerance)


def test_plain_loop(device, fused):
    def loop(trainee, batches):
        for batch in batches:
            trainee.model(*batch).backward()
            trainee.step()

    run_both(device, fused, loop)


def test_scheduler(device, fused):
    def loop(trainee, batches):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(trainee.optimizers[1], 0.5)
        for batch in batches:
            trainee.model(*batch).backward()
            trainee.step()
            scheduler.step()

    run_both(device, fused, loop)


def test_each_table_has_its_own_rate(device, fused):
    tables = [embank.Table(name, 1, 1, init={"constant": 0}, lr=lr) for name, lr in [("a", None), ("b", 2), ("c", 4)]]
    bank = embank.EmbeddingBank(tables, optimizer=embank.SGD(1), device=device, fused=fused)
    assert [(group["name"], group["lr"]) for group in bank.optimizer.param_groups] == [("a", 1), ("b", 2), ("c", 4)]
    bank.optimizer.param_groups[2].update(lr=torch.tensor(8.0))
    bank(torch.zeros(3, dtype=torch.int32, device=device), torch.arange(4, device=device)).sum().backward()
    bank.optimizer.step()
    assert [bank.weight(name).item() for name in "abc"] == [-1, -2, -8]


@pytest.mark.parametrize("way", ["item", "update", "or", "tensor in place", "new group"])
def test_a_rate_that_changes_after_steady_steps_is_used(device, fused, way):
    bank, ids = counting_bank(device, embank.SGD(1), fused=fused), [torch.tensor([7], device=device)]
    groups = bank.optimizer.param_groups
    if way == "tensor in place":
        groups[0]["lr"] = torch.tensor(1.0)
    change = {
        "item": lambda rate: groups[0].__setitem__("lr", rate),
        "update": lambda rate: groups[0].update(lr=rate),
        "or": lambda rate: groups[0].__ior__({"lr": rate}),
        "tensor in place": lambda rate: groups[0]["lr"].fill_(rate),
        "new group": lambda rate: groups.__setitem__(0, {**groups[0], "lr": rate}),
    }[way]
    expected = 8
    for rate in 1.0, 2.0, 0.5:
        change(rate)
        for _ in range(3):
            bank(ids).sum().backward()
            bank.optimizer.step()
            expected -= rate
            assert bank.weight("t")[7].tolist() == [expected] * 4


def assert_next_steps_use(bank, rate):
    for _ in range(3):
        before = bank.weight("t")[7].clone()
        bank([torch.tensor([7], device=bank.device)]).sum().backward()
        bank.optimizer.step()
        assert_close(bank.weight("t")[7], before - rate)


@pytest.mark.parametrize("copied", [list, copy.deepcopy, lambda groups: [dict(group) for group in groups]])
def test_the_list_of_groups_can_be_replaced(device, fused, copied):
    bank = counting_bank(device, embank.SGD(1), fused=fused)
    assert_next_steps_use(bank, 1)
    groups = bank.optimizer.param_groups = copied(bank.optimizer.param_groups)
    for rate in 2, 0.5:
        groups[0]["lr"] = rate
        assert_next_steps_use(bank, rate)
    for other in copy.deepcopy(bank), pickle.loads(pickle.dumps(bank)):
        assert_next_steps_use(other, 0.5)
        other.optimizer.param_groups[0]["lr"] = 4
        assert_next_steps_use(other, 4)
    assert_next_steps_use(bank, 0.5)


@pytest.mark.parametrize("change", [list.reverse, list.pop, lambda groups: groups.append(groups[0])])
def test_groups_that_do_not_match_the_tables_are_refused(fused, change):
    bank, fresh, batch = make_bank("cpu", fused=fused), make_bank("cpu"), make_batch("cpu")
    groups = list(bank.optimizer.param_groups)
    change(bank.optimizer.param_groups)
    with pytest.raises(ValueError, match="one parameter group for each table"):
        train(bank, batch)
    assert_same_bits(bank, fresh)
    bank.optimizer.param_groups = groups
    bank.zero_grad()
    for each in bank, fresh:
        train(each, batch)
    assert_same_bits(bank, fresh)


def test_a_group_still_sets_the_rate_after_the_bank_is_converted(device, fused):
    bank = counting_bank("cpu", embank.SGD(1), fused=fused)
    group = bank.optimizer.param_groups[0]
    assert_next_steps_use(bank, 1)
    group["lr"] = 2
    assert_next_steps_use(bank.to(device, torch.float64), 2)
    group["lr"] = 4
    assert_next_steps_use(bank, 4)


def test_a_loaded_tensor_rate_is_a_copy(fused):
    source, bank = (counting_bank("cpu", embank.SGD(1), fused=fused) for _ in range(2))
    assert_next_steps_use(bank, 1)
    source.optimizer.param_groups[0]["lr"] = torch.tensor(2.0)
    bank.optimizer.load_state_dict(source.optimizer.state_dict())
    source.optimizer.param_groups[0]["lr"].fill_(4)
    assert_next_steps_use(bank, 2)


def test_two_lookups_make_one_update(device, fused):
    bank = counting_bank(device, embank.Adagrad(lr=0.1), fused=fused)
    batch = torch.tensor([0], device=device), torch.tensor([0, 1], device=device)
    (bank(*batch) + bank(*batch)).sum().backward()
    bank.optimizer.step()
    assert bank.weight("t")[0].tolist() == pytest.approx([0.9] * 4)
    assert bank.state("t")["sum"][0].tolist() == [4] * 4
    assert bank.optimizer.state_dict()["state"]["t"]["step"] == 1


@pytest.mark.parametrize("recompute", [None, "reentrant", "non-reentrant"])
def test_two_towers(device, fused, recompute):
    towers = [(make_batch(device, 4, 2), make_batch(device, 7, 1)) for _ in range(3)]

    def loop(trainee, _):
        def tower(gain, indices, offsets, features):
            return (gain * trainee.model.sparse(indices, offsets, features=features)).sin().sum()

        def run(*arguments):
            if recompute is None:
                return tower(*arguments)
            return checkpoint(tower, *arguments, use_reentrant=recompute == "reentrant")

        gain = torch.tensor(2.0, device=device, requires_grad=True)
        for query, candidate in towers:
            (run(gain, *query, ["history", "user"]) * run(gain, *candidate, ["item"])).backward()
            trainee.step()

    run_both(device, fused, loop, rtol=1e-4, atol=1e-5)


def test_autocast_and_evaluation(device, fused):
    def loop(trainee, batches):
        for batch in batches:
            with torch.autocast(device, torch.bfloat16):
                loss = trainee.model(*batch)
            for mode in torch.no_grad, torch.inference_mode:
                with mode():
                    assert not trainee.model(*batches[-1]).requires_grad
            trainee.model(*batches[0])  # a graph that dies with no backward
            loss.backward()
            trainee.step()

    run_both(device, fused, loop, rtol=1e-2, atol=1e-3)


def test_accumulation_and_clipping(device):
    norms = []

    def loop(trainee, batches):
        for number, batch in enumerate(batches):
            trainee.model(*batch).backward()
            if number % 3:  # in the middle of an accumulation too
                norms.append(clip_grad_norm_(trainee.model.parameters(), 0.01))
            if number % 3 == 2:
                trainee.step()

    run_both(device, False, loop, steps=6)
    assert_close(norms[:4], norms[4:])


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("step_after_clearing", [True, False])
def test_zero_grad_of_the_model_discards(device, set_to_none, step_after_clearing):
    def loop(trainee, batches):
        for batch in batches:
            trainee.model(*batches[0]).backward()
            trainee.model.zero_grad(set_to_none)
            if step_after_clearing:
                trainee.step()
            trainee.model(*batch).backward()
            trainee.step()

    run_both(device, False, loop)


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("dense_optimizer", ["own", "all parameters", "all parameters, fused"])
def test_grad_scaler(device, clip, dense_optimizer):
    scales = []

    def loop(trainee, batches):
        if dense_optimizer != "own" and isinstance(trainee.model.sparse, embank.EmbeddingBank):
            trainee.optimizers[0] = torch.optim.SGD(trainee.model.parameters(), 0.05, fused="fused" in dense_optimizer)
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for number, batch in enumerate(batches):
            scaler.scale(trainee.model(*batch) * (float("inf") if number == 1 else 1)).backward()
            if clip:
                for optimizer in trainee.optimizers:
                    scaler.unscale_(optimizer)
                clip_grad_norm_(trainee.model.parameters(), 0.01)
            for optimizer in trainee.optimizers:
                scaler.step(optimizer)
            scaler.update()
            trainee.model.zero_grad()
        scales.append(scaler.get_scale())

    run_both(device, False, loop)
    assert scales == [512, 512]


@pytest.mark.parametrize("way", ["plain", "list", "iterator", "recomputed", "compiled"])
def test_grad_scaler_on_a_fused_bank_is_refused_before_any_update(device, way):
    scaler, batch = torch.amp.GradScaler(device), make_batch(device)
    bank, unharmed = make_bank(device), make_bank(device)

    def loss_of(gain):
        return (gain * bank(*batch)).sum()

    gain = torch.ones(1, device=device, requires_grad=True)
    if way == "recomputed":
        loss = checkpoint(lambda gain: checkpoint(loss_of, gain, use_reentrant=True), gain, use_reentrant=True)
    else:
        loss = (torch.compile(loss_of, backend="aot_eager") if way == "compiled" else loss_of)(gain)
    with pytest.raises(RuntimeError, match="fused=False"):
        torch.autograd.backward(scaler.scale({"list": [loss], "iterator": iter([loss])}.get(way, loss)))
    for each in bank, unharmed:
        train(each, batch)
    assert_same_bits(bank, unharmed)


def test_grad_scaler_may_not_step_a_fused_bank(device):
    scaler = torch.amp.GradScaler(device)
    scaler.scale(torch.ones(1, device=device))
    with pytest.raises(RuntimeError, match="fused=False"):
        scaler.step(make_bank(device).optimizer)


def test_grad_scalers_that_scale_no_update_leave_a_fused_bank_alone(device):
    bank, ids = counting_bank(device, embank.SGD(1)), [torch.tensor([0], device=device)]
    scaler, disabled = torch.amp.GradScaler(device), torch.amp.GradScaler(device, enabled=False)
    gain = torch.ones(1, device=device, requires_grad=True)
    loss = (gain * bank(ids)).sum()
    scaler.scale(gain.sum()).backward()
    torch.autograd.grad(scaler.scale(loss), gain, retain_graph=True)
    disabled.scale(loss).backward()
    disabled.step(bank.optimizer)
    assert bank.weight("t")[0].tolist() == [0] * 4


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("way", ["in place", "data", "new data", "foreach", "new tensor"])
def test_scaling_the_gradient_of_the_anchor_scales_the_update(device, way, micro_batches):
    bank, ids = counting_bank(device, embank.SGD(1), fused=False), [torch.tensor([7], device=device)]
    anchor = bank.anchor
    halve = {
        "in place": lambda: anchor.grad.div_(2),
        "data": lambda: anchor.grad.data.div_(2),
        "new data": lambda: setattr(anchor.grad, "data", anchor.grad / 2),
        "foreach": lambda: torch._foreach_div_([anchor.grad], 2),
        "new tensor": lambda: setattr(anchor, "grad", anchor.grad / 2),
    }[way]
    expected = 8
    for halved in False, True, False, True:
        for micro_batch in range(micro_batches):
            bank(ids).sum().backward()
            if halved and micro_batch == 0:
                halve()
        bank.optimizer.step()
        bank.optimizer.zero_grad()
        expected -= micro_batches - halved / 2
        assert bank.weight("t")[7].tolist() == [expected] * 4


def test_a_write_that_pytorch_does_not_count_scales_the_update():
    bank = counting_bank("cpu", embank.SGD(1), fused=False)
    bank([torch.tensor([7])]).sum().backward()
    bank.anchor.grad.numpy()[0] /= 4
    bank.optimizer.step()
    assert bank.weight("t")[7].tolist() == [7.75] * 4


def test_hooks_and_the_profiler_see_the_step():
    optimizer, seen = make_bank("cpu", fused=False).optimizer, []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
    ):
        with register(lambda stepped, *_: seen.append(stepped)):
            assert optimizer.step(lambda: 3) == 3
    assert seen == [optimizer] * 3
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#BankOptimizer.step" in [event.name for event in profile.function_events]


def test_trainable_sample_weights(device, fused):
    gradients = []

    def loop(trainee, batches):
        for indices, offsets in batches:
            weights = torch.linspace(-1, 2, len(indices), device=device, requires_grad=True)
            trainee.model(indices, offsets, weights).backward()
            gradients.append(weights.grad)
            trainee.step()

    run_both(device, fused, loop)
    assert_close(gradients[:4], gradients[4:])


def test_gradcheck_of_sample_weights_trains_nothing(device):
    bank = make_bank(device).double()
    indices, offsets = make_batch(device)
    weights = torch.rand(len(indices), dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda weights: bank(indices, offsets, weights), weights)
    assert_same_bits(bank, make_bank(device).double())


def test_double_backward_through_sample_weights_is_refused(device):
    bank, (indices, offsets) = make_bank(device), make_batch(device)
    weights = torch.rand(len(indices), device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(bank(indices, offsets, weights).sum(), weights, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        (gradient.square().sum() + weights.sum()).backward()
    assert_same_bits(bank, make_bank(device))


def test_freezing(device, fused):
    bank, fresh, batch = make_bank(device, fused=fused), make_bank(device), make_batch(device)
    for frozen in True, False:
        bank.freeze("item", frozen)
        bank(*batch).sum().backward()
        bank.optimizer.step()
        assert torch.equal(bank.weight("item"), fresh.weight("item")) == frozen
        assert not torch.equal(bank.weight("user"), fresh.weight("user"))
    assert not bank.requires_grad_(False)(*batch).requires_grad


def test_a_failed_backward_trains_nothing_and_the_next_works(device):
    bank = counting_bank(device, embank.SGD(1))
    batch = torch.tensor([0], device=device), torch.tensor([0, 1], device=device)
    failing = torch.ones(1, device=device, requires_grad=True).clone()
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing + bank(*batch)).sum().backward()
    bank(*batch).sum().backward()
    assert bank.weight("t")[0].tolist() == [0] * 4


def test_backward_again_needs_retain_graph(device):
    bank = counting_bank(device, embank.SGD(1))
    loss = bank([torch.tensor([7], device=device)]).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    assert bank.weight("t")[7].tolist() == [6] * 4


def test_threads_lose_no_update(device):
    bank, ids = counting_bank(device, embank.SGD(1)), torch.tensor([0], device=device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: bank([ids]).sum().backward(), range(200)))
    assert bank.weight("t")[0].tolist() == [-199] * 4


def test_approximate_updates(device):
    bank = counting_bank(device, embank.SGD(1, exact=False))
    batch = torch.tensor([7, 7], device=device), torch.tensor([0, 2], device=device)
    (bank(*batch) + bank(*batch)).sum().backward()
    assert bank.weight("t")[7].tolist() == [4] * 4
    with pytest.raises(ValueError, match="fused=True"):
        counting_bank(device, embank.SGD(exact=False), fused=False)


def test_batches_of_millions_of_ids(device, fused):
    bank, expected = counting_bank(device, embank.SGD(1), fused=fused), torch.arange(1.0, 9)
    for _ in range(3):
        indices = torch.randint(0, 8, (1 << 21,))
        bank(indices.to(device), torch.arange(0, len(indices) + 1, 32, device=device)).sum().backward()
        bank.optimizer.step()
        expected -= indices.bincount()
    assert bank.weight("t")[:, 0].tolist() == expected.tolist()
