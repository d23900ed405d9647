"""The table and the plot of all the cascades that were tried."""

from quickvit.accelerate.loss_bound import Plan
from quickvit.accelerate.search import Search
from quickvit.analysis.tradeoff import Point, markdown_table


def search_table(search: Search, max_points: float, device: str) -> str:
    def cells(plan: Plan) -> dict[str, str]:
        return {
            "First stage": plan.first.name,
            "If unsure": f"{plan.second.name}, for {plan.passed_on:.0%}" if plan.second else "",
            "Photos/s": f"{1 / plan.seconds:,.1f} ({search.original_seconds / plan.seconds:.2f}x)",
            "Worst case": f"{search.original_seconds / plan.worst_seconds:.2f}x",
            "Expected loss": f"{100 * plan.expected_loss:.2f}",
            "Loss bound": f"{100 * plan.loss_bound:.2f}",
            "On val": f"{100 * plan.val_loss:.2f}",
            "Verdict": "chosen" if plan is search.chosen else "within the loss" if plan.is_within else "loses too much",
        }

    return (
        f"{markdown_table([cells(plan) for plan in search.plans])}\n\n"
        f"The original runs {1 / search.original_seconds:,.1f} photos/s on {device}. Losses are in points of "
        f"{search.measure}, and the loss bound must be within {max_points:g}. "
        "The worst case is the speed if every photo needs both stages.\n"
    )


def search_points(search: Search) -> dict[str, list[Point]]:
    accuracy = search.original_scores.headline(search.is_balanced)[0]
    series = {"the original": [Point(1 / search.original_seconds, accuracy, accuracy, accuracy)]}
    for plan in search.plans:
        name = "; then ".join(t.name for t in (plan.first, plan.second) if t) + " (chosen)" * (plan is search.chosen)
        expected = accuracy - plan.expected_loss
        series[name] = [Point(1 / plan.seconds, expected, accuracy - plan.loss_bound, expected)]
    return series
