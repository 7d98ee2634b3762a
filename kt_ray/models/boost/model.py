"""Gradient-boosted trees on features from one causal pass: our model for first attempts."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from kt_ray.models.base import Model, Prediction, RowPredictor, Weights, require_positive, sigmoid
from kt_ray.models.histories import Histories
from kt_ray.models.logistic.elo import Elo

# With up to this many training students, the prediction is plain Elo's. Its share then falls with their number.
_FEW_STUDENTS, _POWER = 10, 0.6
_FEWEST_TREES, _ROWS_FOR_ALL_TREES = 45, 360_000
_ELO = "elo."


@dataclass(frozen=True)
class Boost(Model):
    """The trees correct an Elo prediction. A small log gets fewer than `trees`, by its size alone.

    With few students the trees learn those students, so the prediction is drawn toward that of plain Elo.
    """

    predicts_new_skills: ClassVar[bool] = True

    trees: int = 150
    learning_rate: float = 0.11
    leaves: int = 64
    min_rows_in_leaf: int = 300
    feature_share: float = 0.25
    ridge: float = 30.0

    def __post_init__(self) -> None:
        if find_spec("lightgbm") is None:
            raise ValueError("it needs LightGBM: pip install 'kt-coldstart[boost]'")
        require_positive(self, "trees", "learning_rate", "min_rows_in_leaf")
        if self.leaves < 2 or not 0 < self.feature_share <= 1 or self.ridge < 0:
            raise ValueError("leaves must be at least 2, feature_share above 0 and at most 1, and ridge at least 0")

    def fit(self, train: Histories, rng: np.random.Generator) -> Weights:
        import lightgbm

        from kt_ray.models.boost import features as boost_features

        tables, features, answers = boost_features.learn(train, rng)
        n_categories = sum(values.dtype == object for values in train.before.values())
        categories = list(range(features.shape[1] - n_categories, features.shape[1]))
        options = {
            "objective": "binary",
            "learning_rate": self.learning_rate,
            "num_leaves": self.leaves,
            "min_data_in_leaf": min(self.min_rows_in_leaf, 1 + train.n_rows // 50),
            "feature_fraction": self.feature_share,
            "lambda_l2": self.ridge,
            "max_bin": 63,
            "bin_construct_sample_cnt": 50_000,
            "num_threads": 1,  # Ray gives a fit one core.
            "force_col_wise": True,
            "deterministic": True,
            "seed": int(rng.integers(2**31)),
            "verbose": -1,
        }
        rows = lightgbm.Dataset(features, answers, init_score=features[:, 0], categorical_feature=categories)
        n_trees = max(_FEWEST_TREES, 10 + int(self.trees * np.sqrt(train.n_rows / _ROWS_FOR_ALL_TREES)))
        trees = lightgbm.train(options, rows, min(self.trees, n_trees))
        elo = {_ELO + name: value for name, value in Elo().fit(train, rng).items()}
        share = min(1.0, _FEW_STUDENTS / train.n_students) ** _POWER
        learned = {"trees": np.frombuffer(trees.model_to_string().encode(), np.uint8), "share_of_elo": np.array(share)}
        return tables | elo | learned

    def predict(self, weights: Weights, data: Histories) -> Prediction:
        return self.predictor(weights)(data, slice(None))

    def predictor(self, weights: Weights) -> RowPredictor:
        import lightgbm

        from kt_ray.models.boost import features as boost_features

        trees = lightgbm.Booster(model_str=weights["trees"].tobytes().decode())
        of_elo = {name.removeprefix(_ELO): value for name, value in weights.items() if name.startswith(_ELO)}

        def predict(data: Histories, rows: Any) -> Prediction:
            features = boost_features.features(weights, data, rows)
            p = sigmoid(features[:, 0] + trees.predict(features, raw_score=True, num_threads=1))
            if share := weights.get("share_of_elo"):  # A fit of format version 1 has none.
                p += share * (Elo().predict(of_elo, data).p[rows] - p)
            return Prediction(p)

        return predict
