"""A user's module over padded batches, as in examples/gru.py."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import coldstart
from examples.gru import GRU, Network
from kt_ray.models.check_logs import example_log
from kt_ray.models.checks import ModelCheckError
from kt_ray.models.neural.padding import Padded
from tests.helpers import assert_same_results

QUICK = {"width": 16, "epochs": 3, "learning_rate": 0.02}


@pytest.mark.parametrize("chunk", [200, 7])
def test_the_example_passes_the_suite(chunk):
    assert coldstart.check_model(GRU(chunk=chunk, **QUICK))


class Recites(torch.nn.Module):
    """Its logit is a number whose digits are the skills and answers before a step, and then that step's skill."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, batch):
        seen, logits = torch.zeros(len(batch.skill), dtype=torch.float64), []
        for skill, correct in zip(batch.skill.T, batch.correct.T, strict=True):
            logits.append(11 * seen + skill)
            seen = 11 * seen + 1 + 2 * skill + correct
        return torch.stack(logits, dim=1)


def test_each_row_sees_a_window_of_earlier_responses_and_none_of_its_own():
    data = example_log(np.random.default_rng(0), per_skill=False)
    found, student = Padded(Recites(), 5, 8).eval()(data), data.student()
    for row in range(data.n_rows):
        first = data.offsets[student[row]]
        earlier = np.flatnonzero(data.position[first:row] < data.position[row]) + first
        window = earlier if earlier.size < 8 else earlier[-(4 + earlier.size % 4) :]
        digits = [*(1 + 2 * data.skill[window] + data.correct[window]), data.skill[row]]
        assert found[row] == np.polyval(np.array(digits, float), 11)


@dataclass(frozen=True)
class Peeks(GRU):
    def module(self, n_skills, n_items):
        network = Network(n_skills, self.width)
        network.register_forward_hook(lambda _, inputs, logits: logits + 0.01 * inputs[0].correct)
        return network


@dataclass(frozen=True)
class OneShort(GRU):
    def module(self, n_skills, n_items):
        network = Network(n_skills, self.width)
        network.register_forward_hook(lambda _, inputs, logits: logits[:, 1:])
        return network


def test_a_module_that_peeks_or_has_the_wrong_shape_is_told_so():
    with pytest.raises(ModelCheckError, match="changing answers"):
        coldstart.check_model(Peeks(**QUICK))
    with pytest.raises(coldstart.ColdstartError, match="one for each sequence and step"):
        coldstart.check_model(OneShort(**QUICK))


@pytest.mark.slow
def test_it_learns_is_saved_and_predicts_new_skills(spark, log, tmp_path):
    model = replace(GRU(**QUICK), epochs=6)
    run = coldstart.run(log, tmp_path / "run", models={"gru": model, "mean": "skill-mean"}, hold_out="skills")
    lead = run.differences.query("scope == 'overall' and opportunities == 'all' and metric == 'auc_within_fold'")
    assert lead["high"].item() < -0.03 and run.ledger.fits["gru"].fallback == 0 < run.ledger.fits["mean"].fallback
    assert_same_results(coldstart.run(log, tmp_path / "frozen", models_from=tmp_path / "run"), run)
