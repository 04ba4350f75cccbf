"""The search for the pruning fraction. Each stage prunes a model, trains it and evaluates it."""

from dataclasses import dataclass

MAX_AP_LOSS = 0.01  # of AP50, and of AP
UNRECOVERABLE_AP_LOSS = 0.05  # more training does not recover a loss of this size
# Fractions of the prunable cost that a stage keeps.
FIRST_STAGE_FRACTION = 0.25  # low, because large networks train slowly
LATER_STAGE_FRACTION = 0.5
MAX_SEARCH_FRACTION = 0.75  # above this, the saving does not justify a stage, and the search ends
MAX_SPEEDUP_FRACTION = 0.9  # so that the last stages towards --speedup still prune channels


@dataclass(frozen=True)
class Stage:
    start: int  # the index of the stage whose model is the input
    share: float  # the fraction of its prunable cost to keep; 1 only trains, for twice the steps


@dataclass(frozen=True)
class Outcome:
    stage: Stage
    lost: float  # the larger of the decreases in AP50 and in AP from the original
    speedup: float
    is_smallest: bool = False  # too little of the cost is prunable to save time


def select_best_stage(outcomes: list[Outcome], speedup: float | None) -> int:
    """Return the index of the stage whose model is the current result. Stage 0 is the original."""
    if speedup:
        return len(outcomes) - 1
    return max(
        (index for index, outcome in enumerate(outcomes) if outcome.lost <= MAX_AP_LOSS), default=0
    )


def plan_next_stage(outcomes: list[Outcome], speedup: float | None) -> Stage | None:
    return _plan_speedup_stage(outcomes, speedup) if speedup else _plan_accuracy_stage(outcomes)


def _plan_accuracy_stage(outcomes: list[Outcome]) -> Stage | None:
    """Prune until the AP loss exceeds MAX_AP_LOSS even after retraining, then bisect."""
    last, last_index, best_index = (
        outcomes[-1],
        len(outcomes) - 1,
        select_best_stage(outcomes, None),
    )
    if last_index and last.stage.share == 1 and outcomes[last.stage.start].lost <= MAX_AP_LOSS:
        return None  # the last stage was the final fine-tuning
    if last_index != best_index and last.stage.share < 1 and last.lost < UNRECOVERABLE_AP_LOSS:
        return Stage(last_index, 1)
    if not outcomes[best_index].is_smallest and (fraction := _select_next_fraction(outcomes)):
        return Stage(best_index, fraction)
    # The best model may have passed through noise. Fine-tuning gives it a margin on new images.
    return Stage(best_index, 1) if outcomes[best_index].stage.share < 1 else None


def _select_next_fraction(outcomes: list[Outcome]) -> float | None:
    fractions = [outcome.stage.share for outcome in outcomes if outcome.stage.share < 1]
    retrained_indices = {
        outcome.stage.start for outcome in outcomes[1:] if outcome.stage.share == 1
    }
    final_outcomes = [
        outcome for index, outcome in enumerate(outcomes[1:], 1) if index not in retrained_indices
    ]
    if all(outcome.lost <= MAX_AP_LOSS for outcome in final_outcomes):
        return LATER_STAGE_FRACTION if fractions else FIRST_STAGE_FRACTION
    return fractions[-1] ** 0.5 if fractions[-1] ** 0.5 <= MAX_SEARCH_FRACTION else None


def _plan_speedup_stage(outcomes: list[Outcome], speedup: float) -> Stage | None:
    """Prune until the measured speedup reaches `speedup`, then fine-tune once if AP was lost."""
    last, last_index = outcomes[-1], len(outcomes) - 1
    if last_index and last.stage.share == 1:
        return None
    if last.speedup >= speedup or last.is_smallest:
        return Stage(last_index, 1) if last.lost > MAX_AP_LOSS else None
    # Time decreases more slowly than cost, because it includes pre- and postprocessing.
    fraction = max(
        (last.speedup / speedup) ** 1.5,
        LATER_STAGE_FRACTION if last_index else FIRST_STAGE_FRACTION,
    )
    return Stage(last_index, min(fraction, MAX_SPEEDUP_FRACTION))
