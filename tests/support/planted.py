"""Apply switches and check that `align` locates them.

On several ranks: `torchrun -m tests.support.planted FOLDER TP,EP,PP...`.
"""

import json
import random
import sys
from pathlib import Path

from megatron_fp4.diagnostics.align.aligner import Aligner
from megatron_fp4.diagnostics.align.divergence import Location
from megatron_fp4.diagnostics.align.switches import Switch
from megatron_fp4.diagnostics.doctor.quantization import quantization_report
from megatron_fp4.learner.forward import score
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.training.health import Health
from tests.support.models import policy_for
from tests.support.runs import random_requests, tiny_config

LAYERS = 4
OPERATORS = {
    "scale-domain": "expert_input",
    "rounding": "expert_input",
    "accumulation": "down",
    "composition": "activation",
}
# One prompt is longer than a page, for the prefix cache and chunked prefill. Another looks like
# padding.
REQUESTS = [*random_requests([70, 5], copies=2), Request([0, 0, 0], 1)]


def config_for(tp=1, ep=1, pp=1, *settings):
    layout = (f"parallel.tp={tp}", f"parallel.ep={ep}", f"parallel.pp={pp}")
    sizes = ("rollout.max_batch_tokens=64", "learner.micro_batch_tokens=100")
    return tiny_config(
        f"model.layers={LAYERS}", "rollout.max_new_tokens=4", *layout, *sizes, *settings
    )


def run(policy, config, switch=None):
    aligner = Aligner(policy, config, (), switch)
    comparison = aligner.compare(aligner.sample(REQUESTS))
    return comparison, aligner.trace(REQUESTS, comparison)


def assert_located(policy, config, name):
    layer = random.Random(f"{name} {config.parallel}").randrange(LAYERS)
    comparison, trace = run(policy, config, Switch(name, layer))
    assert not comparison.equal
    assert trace.first_difference == Location(layer, OPERATORS[name]), (name, layer, trace)
    assert not any(share for before in trace.layers[:layer] for share in before.flips().values())


def assert_no_bit_differs(policy, config):
    comparison, trace = run(policy, config)
    assert comparison.equal
    assert trace.first_difference is None
    inputs = [r.input_ids.tolist() for r in comparison.rollouts]
    tokens = len({tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))})
    for layer in trace.layers:
        rows = {role: count.compared for role, count in layer.operators.items()}
        assert rows["moe_residual"] == tokens
        assert rows["attention"] == tokens * config.parallel.tp
        assert rows["down"] == tokens * config.model.top_k


def measurements(policy, config):
    """Return metrics that no layout may change. Two sequences of one length need no padding."""
    health = Health(policy)
    with health.watching():
        score(
            policy, [Rollout(list(range(first, first + 24)), [1], []) for first in (0, 50)], 1, 48
        )
    report = quantization_report(config)
    return health.metrics() | report.errors[-1] | {"kl": report.kl}


def check(folder, layout):
    config = config_for(*map(int, layout.split(",")))
    policy = policy_for(config)
    for name in OPERATORS if layout == "2,2,1" else ["accumulation"]:
        assert_located(policy, config, name)
    assert_no_bit_differs(policy, config)
    found = measurements(policy, config)
    if world.rank() == 0:
        Path(folder, layout).write_text(json.dumps(found))


if __name__ == "__main__":
    for layout in sys.argv[2:]:
        check(sys.argv[1], layout)
