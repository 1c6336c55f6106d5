"""Run one rank of examples/stock_pretraining.py, and check what the manual promises about it.

On a GPU nothing is mocked. Without one, only Megatron's CUDA calls are mocked.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.transformer.moe import token_dispatcher

from examples import stock_pretraining as example
from megatron_fp4.compat import cpu_host
from megatron_fp4.drop_in.nvfp4_experts import NVFP4Experts
from tests.support.models import assert_packed_follow_parameters, packed_codes
from tests.support.numbers import GPU, assert_same_tensors, relative_error

STEPS = 20


def already_on_the_host(tensor, as_numpy=False, **_):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def without_cuda():
    cpu_host.install()
    torch.cuda.set_device = torch.cuda.manual_seed = lambda _: None
    torch.cuda.device_count = lambda: 1
    torch.cuda.stream = nullcontext
    torch.cuda.Stream.record_event = lambda _: torch.cuda.Event()
    torch.ones = cpu_host._on_cpu(torch.ones)
    token_dispatcher.maybe_move_tensor_to_cpu = already_on_the_host
    torch.nn.Module.cuda = lambda module: module


def layers_of(model):
    return [layer.mlp.experts for layer in model.module.module.decoder.layers]


def stacks(experts, of=lambda weight: weight):
    """Return the gate_up and down weights as [experts, N, K], from our or the stock experts."""
    if isinstance(experts, NVFP4Experts):
        return [of(experts.gate_up.weight), of(experts.down.weight)]
    pairs = [(each.linear_fc1.weight, each.linear_fc2.weight) for each in experts.local_experts]
    return [torch.stack([of(weight) for weight in same]) for same in zip(*pairs, strict=True)]


def tensors_of(model, of=lambda weight: weight):
    others = [of(p) for name, p in model.named_parameters() if ".experts." not in name]
    return others + [stack for experts in layers_of(model) for stack in stacks(experts, of)]


def same_weights(one, other):
    return all(torch.equal(*pair) for pair in zip(tensors_of(one), tensors_of(other), strict=True))


@torch.no_grad()
def loss_of(model):
    return example.forward_step(example.batches(), model)[0].mean().item()


def codes_in_use(model):
    """Run a forward, check that its codes equal a fresh quantisation, and return them."""
    loss_of(model)
    assert_packed_follow_parameters(model)
    return packed_codes(model)


def trained(model, steps):
    """Train `model` for `steps` steps, and return its optimizer."""
    optimizer = example.build_optimizer(model)
    list(example.train(model, optimizer, steps))
    return optimizer


def save(state, path):
    path.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, path)
    return path


def check_training(model):
    losses, codes = [], codes_in_use(model)
    for loss in example.train(model, example.build_optimizer(model), STEPS):
        losses.append(loss)
        codes, before = codes_in_use(model), codes
        assert not torch.equal(codes, before)
    assert losses[-1] < losses[0] / 2, losses
    print(f"rank {dist.get_rank()}: loss {losses[0]:.3f} to {losses[-1]:.3f}")


def check_checkpoints(ours, folder, **metadata):
    def move(source, target, name):
        assert not same_weights(source, target)
        path = save(source.module.sharded_state_dict(metadata=dict(metadata)), folder / name)
        wanted = target.module.sharded_state_dict(metadata=dict(metadata))
        target.module.load_state_dict(dist_checkpointing.load(wanted, path, strict="raise_all"))
        assert same_weights(source, target)
        assert loss_of(target) == pytest.approx(loss_of(source), rel=0.1)

    stock = example.build_model(nvfp4=False)
    move(ours, stock, "ours")
    trained(stock, 1)
    move(stock, ours, "stock")
    codes_in_use(ours)


def check_optimizer_state(folder):
    """Load Adam's state from our experts into the stock ones, which must save the same state."""

    def state_of(model, optimizer, **options):
        metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
        weights = model.module.sharded_state_dict()
        return {"optimizer": optimizer.sharded_state_dict(weights, metadata=metadata, **options)}

    ours, stock = example.build_model(), example.build_model(nvfp4=False)
    first, optimizer = save(state_of(ours, trained(ours, 2)), folder / "ours"), trained(stock, 1)
    loaded = dist_checkpointing.load(state_of(stock, optimizer, is_loading=True), first)
    optimizer.load_state_dict(loaded["optimizer"])
    second = save(state_of(stock, optimizer), folder / "stock")
    expected, found = (dist_checkpointing.load_plain_tensors(str(path)) for path in (first, second))
    moments = [name for name in expected if "exp_avg" in name]
    assert any("experts.linear_fc1" in name for name in moments)
    assert_same_tensors(*({name: saved[name] for name in moments} for saved in (found, expected)))


def check_gradients(**reduction):
    """Check that both kinds of experts start equal, and get gradients within NVFP4's error."""
    found = []
    for nvfp4 in (True, False):
        torch.manual_seed(1)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        model = example.build_model(nvfp4, **reduction)
        weights = [weight.clone() for weight in tensors_of(model)]
        trained(model, 2)  # DDP learns in the first step when a gradient is ready.
        found.append((weights, tensors_of(model, lambda weight: weight.main_grad)))
    (our_weights, our_gradients), (weights, gradients) = found
    assert all(map(torch.equal, our_weights, weights))
    errors = [relative_error(a, b.double()) for a, b in zip(our_gradients, gradients, strict=True)]
    assert max(errors[-4:]) < 0.5, errors


def main(folder):
    if not GPU:
        without_cuda()
    example.start(ep=int(os.environ["WORLD_SIZE"]))
    model = example.build_model()
    check_training(model)
    check_checkpoints(model, folder / "by offset")
    check_checkpoints(model, folder / "by key", singleton_local_shards=True)
    check_optimizer_state(folder / "optimizer")
    example.pretrain(1, nvfp4=True, load=None, save=folder / "example")
    example.pretrain(1, nvfp4=False, load=folder / "example", save=None)
    check_gradients(overlap_grad_reduce=True, overlap_param_gather=True)
    check_gradients(overlap_grad_reduce=True, grad_reduce_in_fp32=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # The stock layers' globals keep gloo's threads, which can abort an orderly exit.
