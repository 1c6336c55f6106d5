"""Find non-finite weights, so that they are neither saved nor exported."""

from megatron_fp4.families.parameters import Parameter
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world


def first_non_finite(policy: Policy) -> Parameter | None:
    """Return the first parameter with a NaN or infinity on any rank. Every rank must call this."""
    local = [name for name, module in policy.named_weights() if not module.is_finite()]
    found = {name for names in world.gather(local) for name in names}
    return next((p for p in policy.parameter_table.values() if p.name in found), None)
