from functools import partial

from megatron_fp4.parallel.deferred import DeferredGradients


def test_projections_do_not_pile_up_without_an_exchange_and_run_in_order():
    deferred, done = DeferredGradients(), []
    for index in range(5):
        deferred.add_projection(partial(done.append, index))
    assert done == [0, 1, 2]
    deferred.run_all()
    assert done == [0, 1, 2, 3, 4]
