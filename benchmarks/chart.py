"""Results as one picture: a panel of bars for each workload."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare import Result

OURS, OTHERS, INK, FAINT = "#1769aa", "#b4bcc4", "#1f2328", "#656d76"
# In inches.
WIDTH, MARGIN, LETTER, FIGURES = 10.5, 0.2, 0.066, 1.2
TALLEST, BAR, HEADING, FOOTER = 6.0, 0.24, 0.48, 0.5

Panels = dict[str, list[Result]]


def draw(panels: Panels, hardware: str, path: Path) -> None:
    """Draws each titled list of results, whose first is its baseline."""
    columns = _columns({title: results for title, results in panels.items() if _ranked(results)})
    height = max(map(_height, columns)) + FOOTER
    width = WIDTH / len(columns)
    figure = Figure(figsize=(WIDTH, height), facecolor="white")
    for number, column in enumerate(columns):
        names = (result.contender.name for results in column.values() for result in results)
        indent = LETTER * max(map(len, names), default=0) + 0.1
        left, top = number * width + MARGIN, height
        for title, results in column.items():
            top -= HEADING
            figure.text(left / WIDTH, (top + 0.07) / height, title, color=INK, weight="bold")
            extent, span = BAR * len(_ranked(results)), width - indent - 2 * MARGIN
            top -= extent
            box = ((left + indent) / WIDTH, top / height, span / WIDTH, extent / height)
            _panel(figure.add_axes(box), results, span)
    caption = f"Samples a second (median, range) and ratio to each panel's baseline. {hardware}."
    figure.text(MARGIN / WIDTH, 0.15 / height, caption, color=FAINT, size=9)
    figure.savefig(path, dpi=150)


def _columns(panels: Panels) -> list[Panels]:
    """One column, or the two most even ones if that would be too tall."""
    if _height(panels) <= TALLEST:
        return [panels]
    items = list(panels.items())
    splits = ([dict(items[:cut]), dict(items[cut:])] for cut in range(len(items)))
    return min(splits, key=lambda columns: max(map(_height, columns)))


def _height(panels: Panels) -> float:
    return sum(HEADING + BAR * len(_ranked(results)) for results in panels.values())


def _ranked(results: list[Result]) -> list[Result]:
    return sorted((result for result in results if result.standing), key=Result.median)


def _panel(axes: Axes, results: list[Result], span: float) -> None:
    ranked = _ranked(results)
    reach = max(max(result.rates) for result in ranked)
    for row, result in enumerate(ranked):
        ours = result.contender.ours
        axes.barh(row, result.median(), height=0.72, color=OURS if ours else OTHERS)
        axes.hlines(row, min(result.rates), max(result.rates), color=INK, linewidth=0.8)
        label = f"{result.median():,.0f}"
        if result is results[0]:
            label += "  (baseline)"
        elif ratio := result.ratio(results[0]):
            label += f"  ({ratio:.2f}\N{MULTIPLICATION SIGN})"
        position = max(result.rates) + reach * 0.015
        axes.text(position, row, label, va="center", size=9, color=INK if ours else FAINT)
    axes.set_yticks(range(len(ranked)), [result.contender.name for result in ranked])
    axes.set(xlim=(0, reach * span / (span - FIGURES)), ylim=(-0.5, len(ranked) - 0.5), xticks=[])
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.spines[:].set_visible(False)
