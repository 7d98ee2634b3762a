"""The names of the built-in models. Kept apart from their code, so that checking a name is quick."""

from importlib.metadata import entry_points
from typing import Any

ENTRY_POINTS = "coldstart.models"
DEFAULT_MODELS = ["bkt", "pfa", "dkvmn"]

# Name -> the class, and the settings that the name stands for.
BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "bkt": ("kt_ray.models.bkt.model:BKT", {}),
    "pfa": ("kt_ray.models.logistic.pfa:PFA", {}),
    "dkvmn": ("kt_ray.models.neural.dkvmn:DKVMN", {}),
    "skill-mean": ("kt_ray.models.skill_mean:SkillMean", {}),
    "elo": ("kt_ray.models.logistic.elo:Elo", {}),
    "best-lr": ("kt_ray.models.logistic.best_lr:BestLR", {}),
    "dkt": ("kt_ray.models.neural.dkt:DKT", {}),
    "simplekt": ("kt_ray.models.neural.simplekt:SimpleKT", {}),
    "boost": ("kt_ray.models.boost.model:Boost", {}),
    "bkt-prior": ("kt_ray.models.bkt.prior:BKTPrior", {}),
    "bkt-items": ("kt_ray.models.bkt.items:BKTItems", {}),
    "afm": ("kt_ray.models.logistic.afm:AFM", {}),
    "das3h": ("kt_ray.models.logistic.das3h:DAS3H", {}),
    "bkt-forget": ("kt_ray.models.bkt.model:BKT", {"forget": (0.0, 0.5)}),
    "dkvmn-items": ("kt_ray.models.neural.dkvmn:DKVMN", {"items": True}),
    "dkvmn-apart": ("kt_ray.models.neural.dkvmn:DKVMN", {"skills_apart": True}),
    "lr-own": ("kt_ray.models.logistic.best_lr:BestLR", {"other_skills": False, "items": False}),
    "lr-skills": ("kt_ray.models.logistic.best_lr:BestLR", {"items": False}),
    "lr-item": ("kt_ray.models.logistic.best_lr:BestLR", {"other_skills": False}),
}

# What `explain` measures: (model, the model that lacks one thing, that thing).
EXPLANATION = [
    ("lr-skills", "lr-own", "answers on other skills"),
    ("lr-item", "lr-own", "item difficulty"),
    ("best-lr", "lr-own", "both"),
    ("dkvmn", "dkvmn-apart", "other skills, in DKVMN"),
]
EXPLAINING_MODELS = ["lr-own", "lr-skills", "lr-item", "best-lr", "dkvmn-apart", "dkvmn"]


def known_models() -> dict[str, tuple[str, dict[str, Any]]]:
    installed: dict[str, tuple[str, dict[str, Any]]] = {
        entry.name: (entry.value, {}) for entry in entry_points(group=ENTRY_POINTS)
    }
    return BUILT_IN | {name: target for name, target in installed.items() if name not in BUILT_IN}
