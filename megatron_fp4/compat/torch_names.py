"""torch operators that have only a private name. A public name would make each unnecessary."""

import torch

foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
grouped_mm = torch._grouped_mm
