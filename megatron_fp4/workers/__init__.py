"""Worker processes that run users' code, so that it can neither hang nor crash the trainer.

In the trainer, a `Pool` queues calls and hands them to its `WorkerProcess`es. Each of those is a
supervisor process with a worker as its child, and the worker runs the `Server`. This package does
not know what a call computes: rewards/ and episodes/ each supply a `Program`.
"""
