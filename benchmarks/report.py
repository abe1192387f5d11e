"""The results as a Markdown table and a plot."""

import re
from statistics import median

from benchmarks.harness import PEERS
from benchmarks.results import OURS

_MARKERS = re.compile(r"(<!-- results -->\n).*?(<!-- /results -->)", re.DOTALL)
_HEADER = "| row | workload | modelcache | its CPU | others (their CPU) | against the target |"
# These are ten times faster, and would flatten the cold ones on a shared axis.
_WARM_ROWS = ("warm", "no-passthrough")


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def _value(line, name):
    return f"{_number(line.median(name))} {line.unit}"


def _cpu(line, name):
    figures = line.figures[name]
    return f"{_number(median(figures.cpu))} {figures.cpu_unit}"


def _runs(line, name):
    return ", one run" if len(line.figures[name].values) == 1 else ""


def _outcome(line, target, found, is_met):
    unit = "x" if target.versus else f" {line.unit}"
    ratio = f"{_number(found)}x {PEERS.get(target.versus, target.versus)}" if target.versus else ""
    if target.at_least is None and target.at_most is None:
        return ratio
    bound = f"≥ {target.at_least:g}" if target.at_most is None else f"≤ {target.at_most:.4g}"
    verdict = f"{'met' if is_met else '**missed**'} {bound}{unit}"
    return f"{ratio}: {verdict}" if ratio else verdict


def _cells(line):
    others = [
        f"{PEERS.get(name, name)} {_value(line, name)} ({_cpu(line, name)}{_runs(line, name)})"
        for name in line.figures
        if name != OURS
    ]
    return [
        f"{line.title} ({line.note})" if line.note else line.title,
        _value(line, OURS) + _runs(line, OURS),
        _cpu(line, OURS),
        "; ".join(others),
        "; ".join(_outcome(line, *outcome) for outcome in line.outcomes()),
    ]


def table(results):
    rows = [_HEADER, "| --- " * 6 + "|"]
    for name, result in results.items():
        lines = [_cells(line) for line in result.lines]
        if result.error:
            lines.append([f"**failed**: {result.error}", "", "", "", ""])
        rows += [f"| `{name}` | {' | '.join(cells)} |" for cells in lines]
    return "\n".join(rows)


def render(results, page):
    """Rewrite the page between its markers, and draw the plot beside it."""
    machines = " and on ".join(sorted({result.machine for result in results.values()}))
    commits = ", ".join(sorted({f"`{result.commit}`" for result in results.values()}))
    parts = [f"Measured on {machines}, at {commits}.", table(results)]
    races = {False: [], True: []}
    for name, result in results.items():
        races[name in _WARM_ROWS] += filter(_is_race, result.lines)
    if groups := list(filter(None, races.values())):
        _plot(groups, page.with_suffix(".png"))
        parts.insert(1, f"![Throughput of modelcache and its peers]({page.stem}.png)")
    body = "\n\n".join(parts) + "\n"
    page.write_text(_MARKERS.sub(lambda found: found[1] + body + found[2], page.read_text()))


def _is_race(line):
    return line.unit == "GB/s" and line.figures.keys() & PEERS


def _plot(groups, path):
    from matplotlib.figure import Figure

    heights = [sum(len(line.figures) + 1 for line in group) + 2 for group in groups]
    figure = Figure(figsize=(10, 0.19 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    colours = {OURS: "#0072b2", "tuned": "#e69f00", "deployed": "#d55e00", "copy": "#e69f00"}
    for axes, group in zip(panels, groups, strict=True):
        position, centres = 0, []
        for line in group:
            centres.append(position + (len(line.figures) - 1) / 2)
            for name in line.figures:
                bar = axes.barh(position, line.median(name), 0.9, color=colours.get(name, "#999"))
                label = f"{_number(line.median(name))}  {PEERS.get(name, 'modelcache')}"
                axes.bar_label(bar, [label], padding=3, fontsize=8)
                position += 1
            position += 1
        axes.set_yticks(centres, [line.title for line in group], fontsize=9)
        axes.set_ylim(position - 1, -1)
        axes.margins(x=0.25)
        axes.set_xlabel("GB/s, median")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
