"""A plan as the result of `plan --json`: the ranking, the advice, and how far to trust them."""

from dataclasses import asdict

from epd_proxy.loadgen.capacity import IN_TIME_SHARE
from epd_proxy.planning.basis import Basis
from epd_proxy.planning.capacity import Simulator
from epd_proxy.planning.evidence import times
from epd_proxy.planning.layouts import Layout
from epd_proxy.planning.ranking import Ranking
from epd_proxy.wire.body import Json

FORMAT_VERSION = 1
LISTED = 8
_NAMED_TIES = 3


def report(
    basis: Basis, simulator: Simulator, ranking: Ranking, encoder_price: float, rate: float | None
) -> Json:
    layouts, tied = [], ties(ranking, basis) if ranking else []
    for place, (layout, found) in enumerate(ranking.items()):
        factor = 1 + basis.error_of(layout, is_simulated=bool(found.decisions))
        entry = layout._asdict() | {
            "capacity_per_s": _rounded(found.rate),
            "capacity_range_per_s": [_rounded(found.rate / factor), _rounded(found.rate * factor)],
            "ties_with_best": layout in tied,
            "simulated": bool(found.decisions),
            "cost": round(layout.cost(encoder_price), 3),
            "busiest": simulator.busiest(layout, found) if layout.is_split else None,
            "limited_by_preprocessing": simulator.is_limited_by_front_end(layout),
        }
        if rate and (place < LISTED or not layout.is_split):
            outcome = simulator.trial(layout, rate)
            entry["at_rate"] = {"in_time": round(outcome.in_time, 3), **times(outcome.requests)}
        layouts.append(entry)
    text = basis.refusal or advice(ranking, basis, rate) + _preprocessing_advice(simulator, ranking)
    return {
        "format_version": FORMAT_VERSION,
        "layouts": layouts,
        "has_advice": basis.refusal is None,
        "advice": text,
        "warnings": basis.warnings,
        "settings": asdict(simulator.settings) | {"in_time": IN_TIME_SHARE, "rate_per_s": rate},
        **basis.details,
    }


def ties(ranking: Ranking, basis: Basis) -> list[Layout]:
    """The other layouts whose capacity is within the best layout's range."""
    best, *others = ranking
    least = ranking[best].rate / (1 + basis.error_of(best))
    return [each for each in others if ranking[each].rate >= least > 0]


def advice(ranking: Ranking, basis: Basis, rate: float | None) -> str:
    choice, tied = next(iter(ranking)), ties(ranking, basis)
    plain = next(layout for layout in ranking if not layout.is_split)
    split = next((layout for layout in ranking if layout.is_split), None)
    capacity = ranking[choice].rate

    def serves(layout: Layout) -> str:
        return f"{ranking[layout].rate:.3g}"

    if not capacity:
        return "No layout meets the objective even when it is nearly idle. Raise --ttft or --tpot."
    if split is None:
        text = f"Do not split: plain workers serve {serves(plain)} requests a second."
    elif plain in tied or split in tied:
        text = (
            f"A tie: plain workers serve about {serves(plain)} requests a second, and the best "
            f"split, {split}, about {serves(split)}. Measure both with bench --find-capacity."
        )
    elif choice.is_split:
        text = f"Split as {choice}: it serves {serves(choice)} requests a second, and "
        text += f"plain workers serve {serves(plain)}."
        if tied:
            text += f" It ties with {', '.join(map(str, tied[:_NAMED_TIES]))}"
            text += f" and {len(tied) - _NAMED_TIES} more" * (len(tied) > _NAMED_TIES)
            text += ", so measure those too."
    else:
        text = f"Do not split: plain workers serve {serves(plain)} requests a second, and the "
        text += f"best split, {split}, serves {serves(split)}."
    if rate and capacity < rate:
        text += f" That is short of {rate:g}; leave out --workers to see how many are needed."
    elif rate:
        text += f" That is enough for {rate:g}, with --workers {plain.decode}."
    return text


def _preprocessing_advice(simulator: Simulator, ranking: Ranking) -> str:
    best = next(iter(ranking))
    if not (ranking[best].rate and simulator.is_limited_by_front_end(best)):
        return ""
    return (
        " Preprocessing is the limit, since each API server has one thread for media. vLLM's "
        "--api-server-count adds threads, and so do encoders on cheaper cards (--encoder-price)."
    )


def _rounded(rate: float) -> float:
    return float(f"{rate:.4g}")
