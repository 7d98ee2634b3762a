import itertools
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from kt_ray.models.check_logs import example_log
from kt_ray.models.neural import dkvmn_scan, dkvmn_steps, training
from kt_ray.models.neural.dkvmn import DKVMN
from tests.helpers import ROOT, command, one_skill


def textbook_logits(net, data):
    """The equations of the paper, one student and one response at a time."""
    logits = []
    for first, end in itertools.pairwise(data.offsets):
        memory = net.first_memory
        for _, response in itertools.groupby(range(first, end), key=lambda row: data.position[row]):
            writes = []
            for row in response:
                key = net.skill_keys[data.skill[row]]
                w = torch.softmax(net.slot_keys @ key, 0)
                summary = (w @ memory) @ net.summary_of_read + net.summary_of_query(torch.tanh(net.query(key)))
                logits.append(net.output(torch.tanh(summary)))
                writes.append((w[:, None], net.answer_values[2 * data.skill[row] + data.correct[row]]))
            for w, value in writes:
                memory = memory * (1 - w * torch.sigmoid(net.erase(value))) + w * torch.tanh(net.add(value))
    return torch.cat(logits)


@pytest.mark.parametrize("model", [DKVMN(), DKVMN(slots=3, value_width=13)])
@pytest.mark.parametrize("scan", [dkvmn_scan._FusedScan.apply, dkvmn_steps.scan_by_loop], ids=["fused", "loop"])
def test_outputs_and_gradients_equal_a_plain_loop(model, scan, monkeypatch):
    monkeypatch.setattr(dkvmn_scan._FusedScan, "apply", scan)
    torch.manual_seed(0)
    data = example_log(np.random.default_rng(0), per_skill=False).select(np.arange(6))
    net = model.network(data.skills.size, 0).double()
    weights = torch.randn(data.n_rows, dtype=torch.float64)
    ours, plain = net(data), textbook_logits(net, data)
    torch.testing.assert_close(ours, plain, rtol=1e-10, atol=1e-12)
    gradients = (torch.autograd.grad(logits @ weights, list(net.parameters())) for logits in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_updates_equal_pytorchs_optimizers(optimizer):
    torch.manual_seed(0)
    x, ours, theirs = 5 * torch.randn(9, 3), torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
    theirs.load_state_dict(ours.state_dict())
    own = training.Optimizer(DKVMN(optimizer=optimizer, learning_rate=0.05), ours)
    kind, options = {"adam": (torch.optim.Adam, {}), "sgd": (torch.optim.SGD, {"momentum": 0.9})}[optimizer]
    reference = kind(theirs.parameters(), lr=0.05, **options)
    schedule = torch.optim.lr_scheduler.StepLR(reference, 20, 0.667 if optimizer == "sgd" else 1)
    for epoch in range(25):
        own.step(ours(x).square().sum(), epoch)
        reference.zero_grad()
        theirs(x).square().sum().backward()
        if optimizer == "sgd":
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.5625)
        reference.step()
        schedule.step()
    torch.testing.assert_close(ours.weight, theirs.weight, atol=1e-4, rtol=1e-3)


def test_adamw_equals_pytorchs_with_a_warm_up_and_keeps_a_running_mean():
    model, batch = DKVMN(slots=4, value_width=8), one_skill([[0, 1, 1], [1, 0]])
    ours = model.network(1, 0).double()
    theirs, own = deepcopy(ours), training.Optimizer(model, ours)
    tables = [theirs.skill_keys, theirs.answer_values]
    others = [p for p in theirs.parameters() if all(p is not table for table in tables)]
    groups = [{"params": tables, "lr": 0.025, "weight_decay": 0.02}, {"params": others}]
    reference = torch.optim.AdamW(groups, lr=0.005, weight_decay=0.1)
    warm_up = torch.optim.lr_scheduler.LinearLR(reference, 0.1, total_iters=9)
    mean = AveragedModel(theirs, avg_fn=lambda old, new, n: old + (new - old) * max(1 / 30, 8 / (int(n) + 8)))
    for _ in range(260):
        own.step((ours(batch) - 3).square().sum(), 0)
        reference.zero_grad()
        (theirs(batch) - 3).square().sum().backward()
        reference.step()
        warm_up.step()
        mean.update_parameters(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(own.result.state_dict(), mean.module.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("min_gain", "n_epochs", "best_epoch"), [(0, 7, 5), (0.0005, 6, 5), (0.2, 3, 3)])
def test_training_stops_when_gains_are_small_and_keeps_the_best_epoch(monkeypatch, min_gain, n_epochs, best_epoch):
    scores = [0.6, 0.7, 0.7003, 0.7006, 0.7007, 0.69, 0.69, 0.9]
    left = iter(scores)
    monkeypatch.setattr(training, "validation_score", lambda *_: next(left))
    weights = DKVMN(min_gain=min_gain).fit(one_skill([[0, 1]] * 10), np.random.default_rng(0))
    assert (len(scores) - len(list(left)), weights["best_epoch"]) == (n_epochs, best_epoch)


def test_a_dozen_students_are_enough_to_get_past_the_warm_up():
    rng = np.random.default_rng(0)
    train, test = (one_skill([rng.random(30) < rate for rate in rng.choice([0.1, 0.9], n)]) for n in (12, 50))
    weights = DKVMN(epochs=2).fit(train, rng)
    assert np.mean((DKVMN().predict(weights, test).p - test.correct) ** 2) < 0.2  # Guessing gives 0.25.


def test_prediction_uses_the_whole_history():
    rng, model = np.random.default_rng(0), DKVMN(epochs=1, chunk=5)
    weights = model.fit(one_skill(list(rng.integers(2, size=(20, 12)))), rng)
    p = model.predict(weights, one_skill([[0] * 5 + [1], [1] * 5 + [1]])).p
    assert p[0] == p[6]
    assert p[5] != p[11]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
class TestTriton:
    """Each in a process of its own, since Triton decides at import whether it interprets or compiles."""

    def test_kernels_equal_the_plain_loop_in_the_interpreter_and_a_wrong_one_is_refused(self):
        script = """if True:
            import pytest, torch
            from kt_core.errors import SetupError
            from kt_ray.models.neural import dkvmn_triton as gpu
            cpu = torch.device("cpu")
            assert gpu.largest_difference(cpu, torch.float64) < 1e-12
            assert gpu.largest_difference(cpu, torch.float32, slots=4, width=8) < 1e-5
            right = gpu.scan
            gpu.scan = lambda *arguments: right(*arguments) * 1.01
            with pytest.raises(SetupError, match="differs from plain PyTorch"):
                gpu.check_once(cpu, torch.float32, 4)
            print("checked")
        """
        assert "checked" in command(sys.executable, "-c", script, cwd=ROOT, TRITON_INTERPRET="1").stdout

    def test_kernels_compile_for_a100_and_h100(self, tmp_path):
        script = """if True:
            import triton
            from triton.backends.compiler import GPUTarget
            from triton.compiler import ASTSource
            from kt_ray.models.neural import dkvmn_triton as gpu
            sizes = {"slots": 20, "width": 200, "SLOTS": 32, "COLUMNS": gpu.COLUMNS, "KEEP_STATES": True}
            for capability, kernel, kind in [
                (c, k, t) for c in (80, 90)
                for k, t in zip([gpu.forward_kernel] * 2 + [gpu.backward_kernel], ["*fp32", "*fp64", "*fp32"])
            ]:
                types = {n: "constexpr" if n in sizes else "*i64" if n == "offsets" else kind for n in kernel.arg_names}
                source = ASTSource(kernel, types, {n: v for n, v in sizes.items() if n in types})
                built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": 1})
                print(capability, f".target sm_{capability}" in built.asm["ptx"] and len(built.asm["cubin"]) > 1000)
        """
        printed = command(sys.executable, "-c", script, cwd=ROOT, TRITON_CACHE_DIR=str(tmp_path)).stdout
        assert printed.split() == ["80", "True"] * 3 + ["90", "True"] * 3
