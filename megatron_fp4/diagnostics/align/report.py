"""Put the result of `align` into sentences, tables and JSON."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_fp4.config.schema import Config
from megatron_fp4.diagnostics.align.aligner import Comparison, Trace
from megatron_fp4.diagnostics.align.switches import Switch
from megatron_fp4.diagnostics.text import percent, table


@dataclass(frozen=True)
class Report:
    """The result of `align`.

    With an `input` file, `comparison` is about the file's rollouts, and `trace` is about our own
    sampler on the same prompts. `trace` is None if the file's log-probs equal the learner's.
    """

    config: Config
    kernels: str
    switch: Switch | None
    input: Path | None
    comparison: Comparison
    trace: Trace | None

    def verdict(self) -> str:
        gap, side = self.comparison.gap, "The file's" if self.input else "The sampler's"
        if self.comparison.equal:
            return (
                f"{side} log-probs equal the learner's, bit for bit, in all {gap.tokens:,} tokens."
            )
        return (
            f"{side} log-probs differ from the learner's in {gap.differing:,} "
            f"of {gap.tokens:,} tokens."
        )

    def finding(self) -> str:
        """Say where the first difference is, or what it means that the taps found none."""
        if self.trace is None:
            return "There is no difference to locate."
        first = self.trace.first_difference
        if first is not None:
            place = f"layer {first.layer}, operator {first.operator}"
            place = "the head, after the last layer" if first.layer is None else place
            whose = " of this project's sampler, on the same prompts" if self.input else ""
            return f"First difference{whose}: {place}."
        equal = f"No operator differs in any of {self.trace.tokens:,} tapped tokens."
        if self.comparison.equal:
            return equal
        if self.input:
            return (
                f"This project's sampler ran on the same prompts. {equal} So the file comes from "
                "another engine, device, recipe, temperature or checkpoint."
            )
        return (
            f"{equal} The taps run without CUDA graphs, so try rollout.cuda_graphs=false. "
            "If the gap remains, its cause is nondeterministic."
        )

    def setup(self) -> dict[str, str]:
        config, switch, layout = self.config, self.switch, self.config.parallel
        return {
            "model": config.model.path or "random",
            "recipe": config.precision.recipe,
            "layout": f"TP{layout.tp} × EP{layout.ep} × PP{layout.pp}",
            "kernels": self.kernels,
            "rollouts": f"{len(self.comparison.rollouts)} from {self.input or 'the sampler'}",
            "switch": f"{switch.name}, from layer {switch.from_layer}" if switch else "none",
        }

    def figures(self) -> dict[str, str]:
        gap = self.comparison.gap
        return {
            "mean |gap|": f"{gap.mean_abs:.3g}",
            "99th percentile": f"{gap.p99_abs:.3g}",
            "largest": f"{gap.max_abs:.3g}",
            "KL": f"{gap.kl:.3g}",
            "past the clip range": percent(gap.past_clip),
            **({"not finite": str(gap.not_finite)} if gap.not_finite else {}),
        }

    def summary(self) -> str:
        lines = [self.verdict(), self.finding()]
        if not self.comparison.equal:
            lines += ["", table(list(self.figures()), [list(self.figures().values())])]
        if self.trace and self.trace.first_difference:
            rows = [
                [str(layer.layer), *map(percent, layer.flips().values())]
                for layer in self.trace.layers
            ]
            lines += ["", table(["layer", "flipped codes", "scales", "routes"], rows)]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        trace = asdict(self.trace) if self.trace else {}
        return {
            "equal": self.comparison.equal,
            "first_difference": trace.get("first_difference"),
            "setup": self.setup(),
            "gap": asdict(self.comparison.gap),
            "tapped_tokens": trace.get("tokens", 0),
            "layers": trace.get("layers", []),
        }
