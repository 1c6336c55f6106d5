"""Draw small charts as inline SVG, so that a report needs no script and no other file."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = ("#2563b0", "#d97a16", "#2f8f5b")
_INCHES = (4.4, 2.6)
_MAX_LABELS = 10


def bar_chart(labels: Sequence[str], values: Sequence[float], x_label: str) -> str:
    """Return an SVG with one bar for each label. A value that is not finite gets no bar."""
    axes = _new_axes(labels, x_label)
    heights = [value if math.isfinite(value) else 0.0 for value in values]
    axes.bar(range(len(labels)), heights, color=_COLOURS[0])
    return _svg(axes)


def share_chart(
    labels: Sequence[str], series: Mapping[str, Sequence[float | None]], x_label: str
) -> str:
    """Return an SVG with one line for each series of fractions. None leaves a point out."""
    axes = _new_axes(labels, x_label)
    for (name, shares), colour in zip(series.items(), _COLOURS, strict=False):
        known = {index: share for index, share in enumerate(shares) if share is not None}
        axes.plot(list(known), list(known.values()), ".-", color=colour, label=name)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.figure.legend(loc="outside upper left", ncols=len(series), frameon=False, fontsize=8)
    return _svg(axes)


def _new_axes(labels: Sequence[str], x_label: str) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure(figsize=_INCHES, layout="constrained").subplots()
    stride = max(math.ceil(len(labels) / _MAX_LABELS), 1)
    axes.set_xticks(range(0, len(labels), stride), labels[::stride])
    axes.set_xlabel(x_label, fontsize=8)
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
    axes.grid(axis="y", color="#dde1e6")
    axes.set_axisbelow(True)
    return axes


def _svg(axes: "Axes") -> str:
    """Return the chart as an `<svg>` element, with selectable text and reproducible bytes."""
    import matplotlib

    axes.set_ylim(bottom=0)
    document = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}):
        cast("Figure", axes.figure).savefig(document, format="svg", metadata=no_metadata)
    return "<svg" + document.getvalue().partition("<svg")[2]
