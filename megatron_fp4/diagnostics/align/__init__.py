"""The `align` command, which compares sampler and learner and locates their first difference.

A tap is an observer that records an operator's output. A switch is a deliberate change to one of
the sampler's operators, which shows what a difference of that kind costs and that the taps find it.
"""
