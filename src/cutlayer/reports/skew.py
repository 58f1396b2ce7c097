"""The figures for skewed data: the clients' adaptive weights, and the rare classes."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cutlayer.reports.records import Group, Record
from cutlayer.reports.style import Plot, add_legend, looks, new_axes, shortened

THIRDS = ("head", "middle", "tail")
_MOST_PLOTS, _MOST_CLIENTS = 4, 14


def has_long_tail(record: Record) -> bool:
    """Whether it has three classes or more, and the commonest has thrice the rows of the rarest."""
    rows = [entry["train_rows"] for entry in record.summary["per_class"] if entry["test_rows"]]
    return len(rows) > 2 and max(rows) >= 3 * min(rows)


def skew_plots(groups: Sequence[Group]) -> Iterator[Plot]:
    adapting = [(g.label, g.scored[0]) for g in groups if g.scored and g.scored[0].adapts]
    for number, (name, record) in enumerate(adapting[:_MOST_PLOTS], start=1):
        caption = (
            f"Each client's part of the round's average ({name}, seed {record.settings['seed']}). "
            "The legend gives its part of the training rows. Weights for each parameter are shown "
            "by their mean."
        )
        if len(record.weights) > _MOST_CLIENTS:
            caption += f" These are the {_MOST_CLIENTS} heaviest clients."
        file = "weights" if number == 1 else f"weights{number}"
        yield Plot(file, "Adaptive weights", caption, _weights(record))
    scored = [group for group in groups if group.scored]
    if any(record.adapts or has_long_tail(record) for g in scored for record in g.scored[:1]):
        scored = [group for group in scored if len(group.scored[0].summary["classes"]) > 2]
        caption = "The classes in thirds, from the most training rows to the fewest."
        if scored:
            yield Plot("tail", "Head, middle and tail classes", caption, _thirds(scored))


def _weights(record: Record) -> Axes:
    axes, handles, labels = new_axes(), [], []
    rows = {client["name"]: client["train_rows"] for client in record.summary["per_client"]}
    heaviest = sorted(record.weights, key=lambda name: -sum(record.weights[name].values()))
    for name, (colour, dash, marker) in zip(heaviest[:_MOST_CLIENTS], looks(), strict=False):
        own = record.weights[name]
        # A line would join rounds between which the client was absent.
        look = dash if len(own) == record.summary["rounds"] > 1 else marker
        handles += axes.plot(list(own), list(own.values()), look, color=colour, ms=2.5, lw=1)
        labels.append(f"{shortened(name, 14)} ({rows[name] / sum(rows.values()):.0%})")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.set(xlabel="Round", ylabel="Weight", ylim=(0, None))
    add_legend(axes, handles, labels)
    return axes


def _thirds(groups: Sequence[Group]) -> Axes:
    axes, handles, width = new_axes(), [], 0.8 / len(groups)
    for index, (group, (colour, _, _)) in enumerate(zip(groups, looks(), strict=False)):
        seeds = [[record.summary[f"{part}_accuracy"] for part in THIRDS] for record in group.scored]
        values, x = 100 * np.array(seeds, float), np.arange(3) - 0.4 + (index + 0.5) * width
        handles.append(axes.bar(x, values.mean(axis=0), 0.9 * width, color=colour))
        axes.vlines(x, values.min(axis=0), values.max(axis=0), color="#1c1c1c", lw=0.7)
    axes.set_xticks(range(3), [part.capitalize() for part in THIRDS])
    axes.set_ylabel("Accuracy (%)")
    add_legend(axes, handles, [group.label for group in groups])
    return axes
