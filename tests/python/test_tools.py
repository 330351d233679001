"""Tools that walk a model's parameters meet a bank's anchor. Each gives PyTorch's result, or says what to do."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import embank
from embank import EmbankError
from nesterov import Nesterov
from twins import assert_same_bits, counting_bank, look_up, make_bank, make_batch, rows_of, train

UNTRAINED = [1, 2, 3, 4, 5, 6, 7, 8]


def small_model(device, rule=None, **options):
    bank = counting_bank(device, rule or embank.SGD(1), **options)
    return nn.ModuleDict({"bank": bank, "top": nn.Linear(4, 1, device=device)})


def backward(model, row=0):
    """The row's gradient is 1."""
    rows = look_up(model.bank, row)
    (rows.sum() + model.top(rows.detach()).sum()).backward()


def set_gradients(model, change):
    for parameter in model.parameters():
        parameter.grad = change(parameter.grad)


@pytest.mark.parametrize(
    "scale",
    [
        lambda model: clip_grad_norm_(model.parameters(), 0.5),
        lambda model: clip_grad_norm_(model.parameters(), 0.5, foreach=False),
        lambda model: clip_grad_value_(model.parameters(), 0.5),
        lambda model: [parameter.grad.data.div_(2) for parameter in model.parameters()],
        lambda model: set_gradients(model, lambda gradient: gradient / 2),
        lambda model: set_gradients(model, lambda gradient: gradient / 3 * 2),
    ],
)
def test_a_fused_gradient_cannot_be_scaled(device, scale):
    model = small_model(device)
    backward(model)
    with pytest.raises(EmbankError, match="fused=False"):
        scale(model)
    model.zero_grad()
    model.bank.freeze()
    backward(model)
    clip_grad_norm_(model.parameters(), 0.5)


def test_a_fused_step_after_two_updates_is_refused(device):
    bank = counting_bank(device, embank.SGD(1))
    for _ in range(2):
        look_up(bank, 0).sum().backward()
    with pytest.raises(EmbankError, match="fused=False"):
        bank.optimizer.step()
    look_up(bank, 0).sum().backward()
    bank.optimizer.step()
    towers = make_bank(device)
    for feature in "user", "item":
        towers(*make_batch(device, features=1), features=[feature]).sum().backward()
    towers.optimizer.step()


def test_a_backward_in_eval_mode_does_not_train_a_fused_bank(device):
    model = small_model(device).eval()
    for each in model, copy.deepcopy(model):
        with pytest.raises(EmbankError, match="fused=False"):
            backward(each)
    torch.autograd.grad(model.top(look_up(model.bank, 0)).sum(), model.top.weight)
    model.bank.freeze()
    backward(model)
    assert rows_of(model.bank) == UNTRAINED
    model.bank.freeze(frozen=False)
    backward(model.train())
    assert rows_of(model.bank)[0] == 0


def test_subclasses_of_the_scaler_are_watched(device):
    bank = counting_bank(device, embank.SGD(1))

    class Later(torch.amp.GradScaler):
        def scale(self, outputs):
            return outputs * 1024

    scales = [ShardedGradScaler(device).scale, Later(device).scale]
    for scale in *scales, torch.compile(torch.amp.GradScaler(device).scale, backend="eager"):
        with pytest.raises(EmbankError, match="fused=False"):
            scale(look_up(bank, 0).sum()).backward()
    assert rows_of(bank) == UNTRAINED


def test_max_gradient_refuses_a_scaled_gradient(device):
    bank = counting_bank(device, embank.SGD(1, max_gradient=1), fused=False)
    with pytest.raises(EmbankError, match="max_gradient"):
        torch.amp.GradScaler(device).scale(look_up(bank, 0).sum() / 2).backward()
    bank.optimizer.step()
    assert rows_of(bank) == UNTRAINED


def test_autograd_grad_trains_nothing(device, fused):
    model = small_model(device, fused=fused)
    torch.autograd.grad(look_up(model.bank, 0).sum(), list(model.bank.parameters()))
    model.top(look_up(model.bank, 0)).sum().backward(inputs=[model.top.weight])
    model.bank.optimizer.step()
    assert rows_of(model.bank) == UNTRAINED
    look_up(model.bank, 0).sum().backward(inputs=list(model.parameters()))
    model.bank.optimizer.step()
    assert rows_of(model.bank)[0] == 0


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_gradient_that_only_a_dense_optimizer_has_seen_is_not_cleared(device, form, set_to_none):
    model = small_model(device, fused=False)
    dense = torch.optim.Adam(model.parameters(), **form)
    backward(model)
    for clearing in dense, model.bank.optimizer:
        dense.step()
        with pytest.raises(EmbankError, match="JointOptimizer"):
            clearing.zero_grad(set_to_none)
    model.bank.optimizer.step()
    dense.zero_grad(set_to_none)
    assert rows_of(model.bank)[0] == 0


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_can_be_zeroed(device, value):
    bank = counting_bank(device, embank.SGD(1), fused=False)
    for then_another in False, True:
        (look_up(bank, 0) * value).sum().backward()
        bank.zero_grad(set_to_none=False)
        if then_another:
            look_up(bank, 7).sum().backward()
        bank.optimizer.step()
    assert rows_of(bank) == [1, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize("foreach", [True, False])
def test_any_dense_optimizer_may_hold_the_anchor(device, fused, foreach):
    kinds = ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    options = [("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": decay}) for decay in (0, 0.1)]
    for kind, more in [*options, ("SGD", {"maximize": True}), *((kind, {}) for kind in kinds)]:
        model = small_model(device, fused=fused)
        dense = getattr(torch.optim, kind)(model.parameters(), foreach=foreach, **more)
        for _ in range(3):
            backward(model)
            dense.step()
            model.bank.optimizer.step()
            dense.zero_grad()
        assert rows_of(model.bank)[0] == -2, kind
        assert all(type(part) is torch.Tensor for part in dense.state[model.bank.anchor].values())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: clip_grad_value_(model.parameters(), 0.5),
        lambda model: clip_grad_value_(model.parameters(), 0.5, foreach=False),
        lambda model: clip_grad_norm_(model.parameters(), 0.5, norm_type=1),
        lambda model: clip_grad_norm_(model.parameters(), 0.5, norm_type="inf", foreach=False),
        lambda model: [parameter.grad.data.clamp_(-1, 1) for parameter in model.parameters()],
        lambda model: [parameter.grad.view(-1).add_(0.1) for parameter in model.parameters()],
        lambda model: set_gradients(model, lambda gradient: gradient.clamp(-1, 1)),
        lambda model: set_gradients(model, lambda gradient: gradient.clone().clamp_(-1, 1)),
        lambda model: set_gradients(model, lambda gradient: 0.1 * gradient.sign()),
        lambda model: set_gradients(model, lambda gradient: gradient / 2 + 0.1),
        lambda model: set_gradients(model, lambda gradient: gradient * gradient),
        lambda model: set_gradients(model, torch.ones_like),
        lambda model: set_gradients(model, lambda gradient: (gradient / 2) * (gradient / 2)),
        lambda model: set_gradients(model, lambda gradient: (gradient / 2).clamp_(-1, 1) * 2),
        lambda model: set_gradients(model, lambda gradient: 1 / (gradient / 2)),
        lambda model: set_gradients(model, lambda gradient: gradient / (gradient.abs().max() + 1e-8)),
        lambda model: [parameter.grad.div_(parameter.grad.abs().max()) for parameter in model.parameters()],
        lambda model: [each.grad.div_(each.grad.abs().max().item()) for each in model.parameters()],
        lambda model: [each.grad.mul_(0.5 / each.grad.abs().max()) for each in model.parameters()],
        lambda model: [each.grad.mul_(0.5 / float(each.grad.norm(1))) for each in model.parameters()],
        lambda model: set_gradients(model, lambda gradient: (0.5 / gradient.abs().max()) * gradient),
        lambda model: set_gradients(model, lambda gradient: gradient * 2 / gradient.abs().mean().item()),
        lambda model: torch._foreach_add_([model.bank.anchor.grad], [torch.ones_like(model.bank.anchor)], alpha=0.1),
        lambda model: [parameter.grad.mul_(parameter.grad > 1) for parameter in model.parameters()],
    ],
)
def test_only_the_two_norm_can_be_clipped(device, change):
    model = small_model(device, fused=False)
    backward(model)
    with pytest.raises(EmbankError, match="max_gradient"):
        change(model)
    clip_grad_norm_(model.bank.parameters(), 1)
    model.bank.optimizer.step()
    assert rows_of(model.bank)[0] == pytest.approx(0.5)


def test_a_gradient_can_be_scaled_in_several_steps(device):
    three = torch.tensor(3.0, device=device)
    for scale in (
        lambda gradient: gradient / 3 * 2,
        lambda gradient: 4 * (gradient / three).clone() / 2,
        lambda gradient: (gradient * 2).div_(3),
        lambda gradient: gradient.div_(three).mul_(2),
    ):
        model = small_model(device, fused=False)
        backward(model)
        set_gradients(model, scale)
        model.bank.optimizer.step()
        assert rows_of(model.bank)[0] == pytest.approx(1 / 3)


def test_a_gradient_whose_maximum_was_logged_can_be_divided_by_a_count_and_clipped(device):
    model = small_model(device, fused=False)
    backward(model)
    assert model.bank.anchor.grad.abs().max() == 2
    set_gradients(model, lambda gradient: (gradient * 3).div_(torch.tensor(4, device=device)))
    assert clip_grad_norm_(model.bank.parameters(), 1) == 1.5
    model.bank.optimizer.step()
    assert rows_of(model.bank)[0] == pytest.approx(0.5)


def test_a_closure_is_not_taken_for_the_arithmetic_of_its_optimizer(device):
    model = small_model(device, fused=False)
    dense = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, foreach=True)

    def add_noise():
        backward(model)
        gradients = [parameter.grad for parameter in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(gradients, [torch.randn_like(gradient) for gradient in gradients], alpha=0.1)

    for optimizer in dense, embank.JointOptimizer(dense, model.bank.optimizer):
        with pytest.raises(EmbankError, match="max_gradient"):
            optimizer.step(add_noise)
    with torch.device(device):  # this puts a call of its own between the optimizer and the gradient
        dense.step()


def test_an_optimizer_with_a_metaclass_may_add_to_its_gradients(device):
    model = small_model(device, fused=False)
    backward(model)
    Nesterov(model.parameters()).step()
    model.bank.optimizer.step()
    assert rows_of(model.bank) == [0, *UNTRAINED[1:]]


def test_sharpness_aware_minimization_must_leave_the_anchor_out(device):
    model = small_model(device, fused=False)
    joint = embank.JointOptimizer(torch.optim.SGD(model.parameters()), model.bank.optimizer)

    def climb(parameters, clear):
        backward(model)
        with torch.no_grad():
            for parameter in parameters:
                parameter.add_(parameter.grad * 0.05)
        clear()

    for clear in joint.zero_grad, model.zero_grad:
        with pytest.raises(EmbankError, match="sharpness-aware"):
            climb(model.parameters(), clear)
        clear()
    with pytest.raises(EmbankError, match="sharpness-aware"):
        climb(model.parameters(), lambda: backward(model))
    joint.zero_grad()
    climb(model.top.parameters(), joint.zero_grad)
    climb(model.parameters(), joint.step)
    joint.zero_grad()
    assert rows_of(model.bank)[0] == 0


def test_a_perturbation_that_is_taken_back_is_refused_by_a_fused_bank(device):
    model = small_model(device)
    anchor = model.bank.anchor
    for _ in range(2):  # adding alone may be a step that is written by hand
        backward(model)
        anchor.data.add_(change := 0.05 * anchor.grad)
        model.zero_grad()
    backward(model)
    with pytest.raises(EmbankError, match="sharpness-aware"):
        anchor.data.sub_(change)


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_by_hand_may_both_add_and_subtract(device, fused, order):
    bank = counting_bank(device, embank.SGD(1), fused=fused)
    anchor = bank.anchor
    writes = [lambda: anchor.add_(-0.1 * anchor.grad), lambda: anchor.sub_(0.01 * anchor)][::order]
    for _ in range(3):
        look_up(bank, 0).sum().backward()
        with torch.no_grad():
            for write in writes:
                write()
        bank.optimizer.step()
        bank.zero_grad()
    assert rows_of(bank) == [UNTRAINED[0] - 3, *UNTRAINED[1:]]


def test_a_gradient_from_elsewhere_cannot_be_assigned(device, fused):
    bank = counting_bank(device, embank.SGD(1), fused=fused)
    (from_autograd,) = torch.autograd.grad(look_up(bank, 0).sum(), bank.anchor)
    with pytest.raises(EmbankError, match=r"backward\(\)"):
        bank.anchor.grad = from_autograd
    bank.anchor.grad = torch.zeros_like(bank.anchor)
    look_up(bank, 0).sum().backward()
    bank.anchor.grad = stashed = bank.anchor.grad.clone()
    bank.optimizer.step()
    assert rows_of(bank) == [0, *UNTRAINED[1:]]
    if not fused:
        look_up(bank, 1).sum().backward()
        with pytest.raises(EmbankError, match="multiple"):
            bank.anchor.grad = stashed


def test_hooks_on_parameters_may_look_but_not_change(device, fused):
    model, seen = small_model(device, fused=fused), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.norm()))
        parameter.register_hook(lambda gradient: seen.append(gradient.norm()))
    backward(model)
    assert len(seen) == 6
    for clip in lambda gradient: gradient.clamp(-0.1, 0.1), lambda gradient: gradient.clamp_(-0.1, 0.1):
        with model.bank.anchor.register_hook(clip), pytest.raises(EmbankError, match="max_gradient"):
            backward(model, row=1)
    model.bank.optimizer.step()
    assert rows_of(model.bank) == [0, *UNTRAINED[1:]]


def test_a_bank_frozen_after_a_step_lets_the_rest_be_clipped(device):
    model = small_model(device)
    backward(model)
    model.bank.requires_grad_(False)
    model.zero_grad(set_to_none=False)
    backward(model)
    clip_grad_norm_(model.parameters(), 0.5)
    assert clip_grad_norm_(model.top.parameters(), 1).item() == pytest.approx(0.5)


def test_other_parameters_cannot_be_called_with(device):
    bank, ids = counting_bank(device), [torch.tensor([2], device=device)]
    assert torch.func.functional_call(bank, {"anchor": bank.anchor.detach()}, (ids,))[0, 0] == 3
    for other in bank.anchor.detach().clone(), bank.anchor - 0.1, counting_bank(device).anchor:
        with pytest.raises(EmbankError, match="to_modules"):
            torch.func.functional_call(bank, {"anchor": other}, (ids,))


def mixed_into_the_model(model):
    other = copy.deepcopy(model)
    for parameter, added in zip(model.parameters(), other.parameters(), strict=True):
        parameter.data.mul_(0.5).add_(added.data, alpha=0.5)


def by_hand(model):
    for kept, parameter in zip(copy.deepcopy(model).parameters(), model.parameters(), strict=True):
        kept.data.mul_(0.9).add_(0.1 * parameter.data)


@pytest.mark.parametrize(
    "average",
    [
        lambda model: AveragedModel(model).update_parameters(model),
        lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn()).update_parameters(model),
        by_hand,
        lambda model: [parameter.data.copy_(parameter.data / 2) for parameter in model.parameters()],
        lambda model: [nn.init.uniform_(parameter) for parameter in copy.deepcopy(model).parameters()],
        lambda model: [nn.init.normal_(parameter) for parameter in model.parameters()],
        lambda model: [parameter.data.clamp_(-1, 1) for parameter in model.parameters()],
        mixed_into_the_model,
    ],
)
def test_writing_to_parameters_is_refused(device, fused, average):
    model = small_model(device, fused=fused)
    backward(model)
    with pytest.raises(EmbankError, match=r"bank\.weight"):
        average(model)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda parameters: sum(parameter.square().sum() for parameter in parameters),
        lambda parameters: sum(parameter.norm(1) for parameter in parameters),
        lambda parameters: sum((parameter - parameter.detach()).double().pow(2).mean() for parameter in parameters),
        lambda parameters: parameters_to_vector(parameters).square().sum(),
    ],
)
def test_a_penalty_over_the_parameters_is_refused(device, fused, penalty):
    model = small_model(device, fused=fused)
    with pytest.raises(EmbankError, match="all_rows"):
        (look_up(model.bank, 0).sum() + penalty(list(model.parameters()))).backward()
    harmless = 0 * penalty(list(model.parameters())) + sum(each.view(-1)[0] * 0 for each in model.parameters())
    (look_up(model.bank, 7).double().type_as(model.bank.anchor).sum() + harmless).backward()
    model.bank.optimizer.step()
    assert rows_of(model.bank) == [1, 2, 3, 4, 5, 6, 7, 7]


def test_parameters_and_gradients_can_be_logged(device, fused):
    model = small_model(device, fused=fused)
    backward(model)
    for parameter in model.parameters():
        gradient = parameter.grad
        logged = [parameter.norm(), gradient.data.norm(1), gradient.abs().max(), gradient.isnan().any()]
        assert all(type(value) is torch.Tensor for value in logged)
        assert gradient.cpu().numpy().shape == parameter.shape
        assert repr(parameter) and f"{gradient.norm():.3f}"
    assert model.bank.anchor.grad.norm().item() == (0 if fused else 2)
    model.bank.optimizer.step()
    assert rows_of(model.bank)[0] == 0


def test_a_group_refuses_options_that_would_have_no_effect(fused):
    bank = counting_bank("cpu", embank.SGD(1), fused=fused)
    groups = bank.optimizer.param_groups
    groups[0].update(weight_decay=0, note="mine")
    with pytest.raises(EmbankError, match="weight_decay"):
        groups[0]["weight_decay"] = 0.5
    groups[0] = {**groups[0], "momentum": 0.9}
    with pytest.raises(EmbankError, match="momentum"):
        train(bank, [[torch.tensor([0])]])
    assert rows_of(bank) == UNTRAINED


def test_a_schedule_goes_on_after_a_load(tmp_path):
    saved, resumed, restarted = (counting_bank("cpu", embank.SGD(rate)) for rate in (1, 0.1, 0.1))
    schedule = LambdaLR(saved.optimizer, lambda epoch: 0.5**epoch)
    saved.optimizer.step()
    schedule.step()
    saved.save(tmp_path)
    for bank, last_epoch, rate in (resumed, 1, 0.25), (restarted, -1, 0.5):
        bank.load(tmp_path)
        LambdaLR(bank.optimizer, lambda epoch: 0.5**epoch, last_epoch)
        look_up(bank, 0).sum().backward()
        assert rows_of(bank)[0] == 1 - rate


def test_the_seed_comes_from_the_generator_of_pytorch(device):
    def seeded(global_seed, **options):
        torch.manual_seed(global_seed)
        return [make_bank(device, **{"seed": None} | options).weight("user").tolist() for _ in range(2)]

    assert seeded(1) == seeded(1)
    assert seeded(1)[0] not in (seeded(1)[1], seeded(2)[0])
    assert seeded(1, seed=0) == seeded(2, seed=0)
    config = {key: value for key, value in make_bank(device).config.items() if key != "seed"}
    assert embank.EmbeddingBank.from_config(config, device).weight("user").tolist() == seeded(1, seed=0)[0]


def test_a_resume_from_state_dicts_rounds_as_the_unbroken_run(device):
    bank, resumed = (make_bank(device, seed=seed).bfloat16() for seed in (2**64 - 1, 2))
    batch = make_batch(device)
    resumed.load_state_dict(bank.state_dict())
    resumed.optimizer.load_state_dict(bank.optimizer.state_dict())
    for each in bank, resumed:
        train(each, batch)
    assert_same_bits(bank, resumed)


def test_reset_parameters(device, fused):
    given, drawn = (make_bank(device, embank.Adam(0.1), fused=fused, seed=seed) for seed in (5, None))
    first, batch = drawn.weight("user").clone(), make_batch(device)
    for bank in given, drawn:
        train(bank, batch)
        bank(*batch).sum().backward()
        nn.Sequential(bank).apply(lambda module: getattr(module, "reset_parameters", int)())
        assert not torch.equal(bank.weight("user"), first)
        fresh = make_bank(device, embank.Adam(0.1), seed=bank.config["seed"])
        for each in bank, fresh:
            train(each, batch)
        assert_same_bits(bank, fresh)
    assert given.config["seed"] == 5


def test_tables_that_train_cannot_go_to_shared_memory():
    model = small_model("cpu")
    with pytest.raises(EmbankError, match="shared memory"):
        model.share_memory()
    model.bank.freeze()
    assert model.share_memory().top.weight.is_shared()


def test_the_anchor_cannot_be_replaced():
    bank = counting_bank("cpu", embank.SGD(1))
    with pytest.raises(EmbankError, match="fully_shard"):
        bank.anchor = nn.Parameter(torch.zeros(1))
    bank.load_state_dict(copy.deepcopy(bank.state_dict()), assign=True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        bank.load_state_dict(copy.deepcopy(bank.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    look_up(bank, 0).sum().backward()
    assert rows_of(bank)[0] == 0


def test_a_row_that_is_always_padding_begins_as_zeros(device):
    tables = [embank.Table(name, 3, 2, init={"constant": 1}) for name in "ab"]
    features = [embank.Feature(name, name[0], "none", row) for name, row in [("a", 2), ("a2", -1), ("b", 0), ("b2", 1)]]
    bank = embank.EmbeddingBank(tables, features, device=device)
    for _ in range(2):
        assert bank([torch.arange(3, device=device)], features=["a"])[:, 0].tolist() == [1, 1, 0]
        assert bank.weight("b").all()
        bank.reset_parameters()
