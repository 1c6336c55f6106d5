"""Render the report as one HTML page. Every string from a model, file or config is escaped."""

from html import escape

import numpy as np

from megatron_fp4.chat import Tokenizer
from megatron_fp4.diagnostics.align.aligner import Comparison, Trace
from megatron_fp4.diagnostics.align.charts import bar_chart, share_chart
from megatron_fp4.diagnostics.align.divergence import Location
from megatron_fp4.diagnostics.align.report import Report
from megatron_fp4.diagnostics.align.taps import ROLES
from megatron_fp4.rollouts.gap import logprob_gaps

_SHOWN_RESPONSES = 4
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sampler against learner</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: white;
       max-width: 1100px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 14px; margin: 18px 0 6px }
header { border-left: 5px solid #c0392b; padding: 2px 14px } header.equal { border-color: #2f8f5b }
header p { font-size: 16px; margin: 4px 0 0 }
dl { display: flex; flex-wrap: wrap; gap: 4px 28px; margin: 14px 0 }
dt, .prompt, th { color: #5b6573; font-weight: normal } dd { margin: 0; overflow-wrap: anywhere }
.figures dd { font-size: 20px }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)); gap: 0 16px }
svg { width: 100%; max-width: 480px; height: auto } svg text { fill: #5b6573 }
.grid { overflow-x: auto } table { border-spacing: 1px; font-size: 11px; line-height: 1.2 }
td { min-width: 28px; text-align: center; background: #f1f3f5 }
tr > th:first-child { text-align: right }
td.first { outline: 2px solid #1c2430 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f7f8fa; padding: 8px 10px }
</style>
"""


def render_page(report: Report, tokenizer: Tokenizer) -> str:
    """Return the whole page, which loads no other file and runs no script."""
    gap = report.comparison.gap
    trace = report.trace
    positions = [str(bin_.first) for bin_ in gap.by_position]
    charts = {
        "Tokens by size of gap": bar_chart(
            list(gap.by_size), list(gap.by_size.values()), "|gap| in nats, lower edge of the bin"
        ),
        "Mean |gap| by position": bar_chart(
            positions, [bin_.mean_abs for bin_ in gap.by_position], "response token"
        ),
    }
    if trace is not None:
        flips = [layer.flips() for layer in trace.layers]
        series = {name: [shares[name] for shares in flips] for name in flips[0]}
        charts["Codes, scales and routes that differ"] = share_chart(
            [str(i) for i in range(len(flips))], series, "layer"
        )
    sections = [
        f'<header class="{"equal" if report.comparison.equal else "different"}">'
        f"<h1>{escape(report.verdict())}</h1><p>{escape(report.finding())}</p></header>",
        _definitions(report.setup(), "setup"),
        _definitions(report.figures(), "figures"),
        '<div class="charts">',
        *(f"<section><h2>{title}</h2>{chart}</section>" for title, chart in charts.items()),
        "</div>",
        _operator_grid(trace) if trace else "",
        "<h2>The responses with the largest gaps. Hover over a token to see its gap.</h2>",
        *(
            _response(report.comparison, index, tokenizer)
            for index in report.comparison.worst_first()[:_SHOWN_RESPONSES]
        ),
    ]
    return _HEAD + "\n".join(sections) + "\n</html>\n"


def _definitions(items: dict[str, str], kind: str) -> str:
    pairs = (f"<div><dt>{escape(k)}</dt><dd>{escape(v)}</dd></div>" for k, v in items.items())
    return f'<dl class="{kind}">{"".join(pairs)}</dl>'


def _operator_grid(trace: Trace) -> str:
    """Return a table with a row for each operator and a column for each layer."""
    rows = ["<tr><th>layer</th>" + "".join(f"<th>{layer.layer}</th>" for layer in trace.layers)]
    for role in (role for role in ROLES if any(role in layer.operators for layer in trace.layers)):
        cells = []
        for layer in trace.layers:
            count = layer.operators.get(role)
            if count is None:
                cells.append('<td title="not in this layer">·</td>')
                continue
            share = count.share or 0.0
            is_first = trace.first_difference == Location(layer.layer, role)
            cells.append(
                f'<td class="{"first" if is_first else ""}" {_shade(share)} '
                f'title="{count.differing} of {count.compared} rows">'
                f"{max(round(100 * share), 1) if share else ''}</td>"
            )
        rows.append(f"<tr><th>{role}</th>{''.join(cells)}")
    return (
        "<h2>Output rows that differ, in percent, by operator and layer</h2>"
        f'<div class="grid"><table>{"".join(rows)}</table></div>'
    )


def _response(comparison: Comparison, index: int, tokenizer: Tokenizer) -> str:
    """Return a prompt and its response, with each token shaded by its gap."""
    rollout = comparison.rollouts[index]
    gaps = np.zeros(len(rollout.response_ids))
    gaps[rollout.response_mask] = logprob_gaps([rollout], [comparison.learner_logprobs[index]])
    tokens = (
        f'<span {_shade(abs(gap))} title="token {id_}, gap {gap:+.3g}">'
        f"{escape(tokenizer.decode([id_]) or '∎')}</span>"
        for id_, gap in zip(rollout.response_ids, gaps, strict=True)
    )
    prompt = escape(tokenizer.decode(rollout.prompt_ids))
    return f'<pre><span class="prompt">{prompt}</span>{"".join(tokens)}</pre>'


def _shade(amount: float) -> str:
    """Return a background style. Any nonzero amount is visible, and 1 or NaN is the darkest."""
    if amount == 0:
        return ""
    return f'style="background:rgba(214,69,51,{0.12 + 0.55 * min(1.0, amount):.2f})"'
