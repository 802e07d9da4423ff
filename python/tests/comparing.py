"""Compares a function with a reference that PyTorch computes in float64."""

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def results(function, inputs, dtype=None):
    """The outputs, and the gradients for fixed output gradients. Runs in `dtype` if given."""
    if dtype is not None:
        inputs = [t.detach().to(dtype).requires_grad_(t.requires_grad) for t in inputs]
    torch.manual_seed(1)
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    draw = torch.Generator().manual_seed(2)
    # Sixteenths are exact in every dtype.
    grads = [(torch.randn(o.shape, generator=draw) * 16).round().to(o) / 16 for o in outputs]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    return outputs, list(torch.autograd.grad(outputs, wanted, grads)) if wanted else []


def assert_agrees(function, reference, *inputs):
    """The error is at most twice (gradients: three times) the reference's own in that dtype, plus
    one rounding. In float32 it is within 2e-5 of the largest value."""
    ours, exact = results(function, inputs), results(reference, inputs, torch.float64)
    naive = results(reference, inputs)
    for kind, slack, *groups in zip(
        ("output", "gradient"), (2, 3), ours, exact, naive, strict=True
    ):
        for index, (value, truth, plain) in enumerate(zip(*groups, strict=True)):
            assert value.shape == truth.shape
            if value.numel() == 0:
                continue
            rounding = max(torch.finfo(value.dtype).eps / 2, 2e-5) * max(truth.abs().max(), 1e-1)
            limit = slack * (plain - truth).abs().max() + rounding
            assert (value - truth).abs().max() <= limit, f"{kind} {index}"
    assert ours[0][0].dtype == naive[0][0].dtype


def assert_same(first, second):
    """Two sets of `results` differ by no more than the order of a float32 sum."""
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)
