"""The learner: micro-batch packing, the losses, the backward and the optimizer step."""
