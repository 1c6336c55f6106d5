"""Summarise and plot the learning experiment, from its metrics.jsonl files alone.

python tools/learning_results.py runs/learning --plot learning.png
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

RECIPES = ("bf16", "nvfp4", "naive-nvfp4")
WARM_START = "warm-start"
ACCURACY, ENTROPY, GAP = "eval/add-test/avg@1", "train/entropy", "mismatch/mean_abs"
# One evaluation of 1,000 sums is uncertain by about a point, so the last few are averaged.
FINAL_EVALUATIONS = 3
SMOOTHING_STEPS = 10

Rows = list[dict[str, Any]]


def run_folder(experiment: Path, recipe: str, seed: int | str) -> Path:
    return experiment / f"{recipe}-seed-{seed}"


def read_runs(experiment: Path) -> dict[str, list[Rows]]:
    """Each recipe's runs, in order of their seeds."""
    runs: dict[str, list[Rows]] = {}
    for file in sorted(experiment.glob(f"{run_folder(Path(), '*', '*')}/metrics.jsonl")):
        runs.setdefault(file.parent.name.rpartition("-seed-")[0], []).append(_read_rows(file))
    if not runs:
        raise SystemExit(f"{experiment} has no run. Run learning_experiment.py first.")
    return {recipe: runs[recipe] for recipe in (*RECIPES, *runs) if recipe in runs}


def curve(rows: Rows, key: str) -> dict[int, float]:
    return {row["step"]: row[key] for row in rows if row.get(key) is not None}


def summarise(experiment: Path) -> str:
    """Write summary.json, and return it as a Markdown table."""
    start = curve(_read_rows(experiment / WARM_START / "metrics.jsonl"), ACCURACY)
    warm = {"steps": max(start), "accuracy": start[max(start)]}
    recipes = {recipe: _summarise_seeds(runs) for recipe, runs in read_runs(experiment).items()}
    summary = {"warm_start": warm, "recipes": recipes}
    (experiment / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    lines = [
        f"Warm start: {warm['accuracy']:.1%} after {warm['steps']} steps.\n",
        "| Recipe | Steps | Held-out accuracy | By seed | Entropy | Mean gap | Largest gap |",
        "|---|---|---|---|---|---|---|",
    ]
    for recipe, result in recipes.items():
        seeds = ", ".join(f"{accuracy:.1%}" for accuracy in result["accuracy_by_seed"])
        lines.append(
            f"| `{recipe}` | {result['steps']} | {result['accuracy']:.1%} | {seeds} | "
            f"{result['entropy']:.3f} | {result['mean_gap']:.3g} | {result['largest_gap']:.3g} |"
        )
    return "\n".join(lines)


def plot(experiment: Path, path: Path) -> None:
    """A thin line for each seed, and a thick one for their mean."""
    from matplotlib.figure import Figure

    titles = {
        ACCURACY: "Held-out accuracy",
        ENTROPY: "Entropy, nats",
        GAP: "Mean |gap|, nats",
    }
    figure, runs = Figure(figsize=(12, 3.4), layout="constrained"), read_runs(experiment)
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for index, (recipe, seeds) in enumerate(runs.items()):
            curves = [curve(rows, key) for rows in seeds]
            curves = curves if key == ACCURACY else [_smooth(points) for points in curves]
            for points in curves:
                axes.plot(list(points), list(points.values()), f"C{index}", lw=0.6, alpha=0.4)
            steps = [step for step in curves[0] if all(step in points for points in curves)]
            means = [fmean(points[step] for points in curves) for step in steps]
            # Dashed, so that the BF16 line shows where the two coincide.
            style = "--" if recipe == "nvfp4" else "-"
            axes.plot(steps, means, f"C{index}{style}", lw=2, label=recipe)
        axes.set(title=title, xlabel="GRPO step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def _read_rows(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _summarise_seeds(runs: list[Rows]) -> dict[str, Any]:
    def values(rows: Rows, key: str) -> list[float]:
        return list(curve(rows, key).values())

    accuracies = [fmean(values(rows, ACCURACY)[-FINAL_EVALUATIONS:]) for rows in runs]
    return {
        "steps": min(rows[-1]["step"] for rows in runs),
        "accuracy": fmean(accuracies),
        "accuracy_by_seed": accuracies,
        "entropy": fmean(fmean(values(rows, ENTROPY)[-SMOOTHING_STEPS:]) for rows in runs),
        "mean_gap": fmean(fmean(values(rows, GAP)) for rows in runs),
        "largest_gap": max(max(values(rows, "mismatch/max_abs")) for rows in runs),
    }


def _smooth(points: dict[int, float]) -> dict[int, float]:
    values = list(points.values())
    return {
        step: fmean(values[max(index + 1 - SMOOTHING_STEPS, 0) : index + 1])
        for index, step in enumerate(points)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw the curves")
    options = parser.parse_args()
    print(summarise(options.folder))
    if options.plot:
        plot(options.folder, options.plot)


if __name__ == "__main__":
    main()
