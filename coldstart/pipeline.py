"""The commands that work on a run folder, as sequences of stages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from coldstart import gates
from coldstart.config import for_manifest
from coldstart.results import Results
from coldstart.run_state import RunState, differences, opened
from coldstart.stages import evaluate, finish, fit, prepare
from kt_core.errors import EmptyWindowError, SettingsError
from kt_core.settings import Settings

_SETTINGS_OF = {
    "fit": ("models", "model_settings", "explain", "refit", "predictions", "max_training_responses"),
    "evaluate": ("evaluation",),
}


def run(settings: Settings, overwrite: bool = False, instances: Mapping[str, Any] | None = None) -> Results:
    with opened(settings, overwrite, new_dates=overwrite) as state:
        state.instances = dict(instances or {})
        wanted = _checked_orders(state)
        try:
            prepare.prepare(state, [order.model for order in wanted.values() if order.model])
        except EmptyWindowError as error:
            if state.stage("prepare"):  # The results that are here stay as they are.
                raise
            finish.finish_empty(state, error)
        else:
            fit.fit(state, wanted)
            state.engines.stop_ray()
            evaluate.evaluate(state)
            finish.finish(state)
        return Results(state.folder, state.manifest)


def run_prepare(settings: Settings, overwrite: bool = False) -> None:
    with opened(settings, overwrite, new_dates=overwrite) as state:
        _checked_orders(state)
        prepare.prepare(state)
        state.keep_settings()


def run_later_stage(stage: str, settings: Settings, overwrite: bool = False) -> Results:
    """`fit`, `evaluate` or `report`. The settings are the run's own, with any changes that the command makes."""
    with opened(settings, overwrite) as state:
        prepare.require_prepared(state)
        stored = state.manifest["settings"]
        now = for_manifest(state.settings)
        for earlier, names in _SETTINGS_OF.items() if stage != "fit" else ():
            changed = [line for name in names for line in differences(stored[name], now[name], name)]
            if changed and earlier != stage:
                raise SettingsError(f"{'; '.join(changed)}. Give that to `coldstart {earlier}`, which it belongs to.")
        if stage == "fit":
            fit.fit(state, _checked_orders(state))
            state.keep_settings()
        elif stage == "evaluate":
            evaluate.evaluate(state, again=True)
        else:
            gates.check(state.settings, list(state.manifest["fits"]), finish.baseline_of(state))
            finish.finish(state, again=True)
        return Results(state.folder, state.manifest)


def _checked_orders(state: RunState) -> dict[str, fit.Order]:
    """Whatever is wrong with the models, the baseline or the gates is said before any work starts."""
    wanted = fit.orders(state)
    gates.check(state.settings, [*wanted, *state.manifest["fits"]], finish.baseline_of(state))
    return wanted
