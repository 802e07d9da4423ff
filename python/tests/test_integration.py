"""Every operation under the rest of PyTorch: compilers, transforms, autocast, graphs, threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from comparing import assert_same, leaf, results
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mha.torch
from mha.torch import scaled_dot_product_attention as sdpa


class Everything(torch.nn.Module):
    """Uses each differentiable operation once. x is [batch, length, 16]."""

    def __init__(self, device, dropout=0.0):
        super().__init__()
        self.dropout = dropout
        self.layer = mha.torch.TrainingLayer(16, 2, attention_dropout=dropout, device=device)
        self.heads = mha.torch.MultiheadAttention(16, 2, dropout, add_bias_kv=True, device=device)
        self.weight = torch.nn.Parameter(torch.randn(16, 16, device=device) / 4)

    def forward(self, x):
        x = self.heads(x, x, x)[0]
        x = mha.torch.layer_norm(self.layer(x, causal=True), [16], self.weight[0], self.weight[1])
        x, total = mha.torch.add_norm(
            mha.torch.linear(x, self.weight), x, rms=True, dropout=self.dropout
        )
        heads = mha.torch.silu_gate(x, total).unflatten(2, (2, 8))
        q, k = mha.torch.rotary(heads, heads, mha.torch.Rotation())
        near = mha.torch.attention(
            q, k, heads, window_left=3, sinks=self.weight[2, :2], return_lse=True
        )
        out, _ = mha.torch.merge_attention(
            *near, *mha.torch.attention(k, q, heads, return_lse=True)
        )
        out = out.transpose(1, 2)
        out = sdpa(out, out[:, :1], out[:, 1:], x[0, :, 0] < 9, self.dropout, enable_gqa=True)
        return mha.torch.dropout(mha.torch.softmax(mha.torch.rms_norm(out, [8]), 2), self.dropout)


def run(model, x, function=None):
    return results(
        lambda x, *_: (model if function is None else function)(x), [x, *model.parameters()]
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mha":
            self.calls.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


def test_opcheck():
    model, x = Everything("cpu", 0.25), leaf(2, 5, 16)
    with Recorder() as recorder:
        through_the_dispatcher = run(model, x)
    assert_same(through_the_dispatcher, run(model, x))
    assert len(recorder.calls) == 20
    for operator, args in recorder.calls.items():
        forward = not operator.name().endswith("backward")
        args = [
            a.detach().requires_grad_(forward and a.requires_grad) if torch.is_tensor(a) else a
            for a in args
        ]
        torch.library.opcheck(operator, args)


def test_compile_with_changing_shapes():
    model = Everything("cpu")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    x, longer = leaf(2, 5, 16), leaf(3, 7, 16)
    assert_same(run(model, x, compiled), run(model, x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run(model, longer, compiled), run(model, longer))


def test_inductor(device):
    """Two like calls draw two masks, and backward meets the mask of its forward."""

    def twice(q, v):
        return [sdpa(q, q, v, dropout_p=0.5) for _ in range(2)]

    q, v = torch.zeros(1, 1, 16, 16, device=device), torch.eye(16, device=device)[None, None]
    quick = {"fallback_random": True, "cpp.vec_isa_ok": True}  # On the CPU, this compiles no C++.
    compiled = torch.compile(twice, fullgraph=True, options=quick if device == "cpu" else None)
    first, second = compiled(q, v.requires_grad_())
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first, v, v.detach())[0], first.detach().mT)


def test_export_and_the_meta_device():
    model, x = Everything("cpu"), torch.randn(2, 5, 16)
    assert_same(torch.export.export(model, (x,)).module()(x), model(x))
    assert_same(torch.jit.trace(lambda x: mha.torch.softmax(x, 1), x)(-x), (-x).softmax(1))
    assert Everything("meta", 0.1)(x.to("meta")).shape == (2, 2, 5, 8)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func():
    def per_sample_gradients(space):
        def loss(x):
            x = space.layer_norm(x, [8])
            return space.softmax(space.scaled_dot_product_attention(x, x, x), 0).square().sum()

        return torch.func.vmap(torch.func.grad(loss))(x)

    x = torch.randn(3, 5, 8)
    assert_same(per_sample_gradients(mha.torch), per_sample_gradients(functional))


class Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def test_tensors_that_only_stand_for_their_values(device):
    def calls(space):
        def norm(x):
            return space.layer_norm(x, [8])

        return [
            norm(torch.complex(x, x).conj().imag),
            torch.autograd.grad(norm(x), x, torch.complex(grads[0], grads[0]).conj().imag),
            torch.autograd.grad(norm(x), x, grads, is_grads_batched=True),
            torch.autograd.grad((norm(x).sgn() + x).sum(), x),
            torch.autograd.grad((Cut.apply(norm(x)) + x).sum(), x),
        ]

    x, grads = leaf(3, 8, device=device), torch.randn(2, 3, 8, device=device)
    assert_same(calls(mha.torch), calls(functional))
    out = mha.torch.dropout(x)
    assert_same(
        torch.autograd.grad(out, x, grads, is_grads_batched=True)[0], 2 * grads * (out != 0)
    )


def test_what_cannot_be_differentiated_says_so():
    x = leaf(3, 8)
    (grad,) = torch.autograd.grad(mha.torch.softmax(x, 1).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (grad.sum() + x.sum()).backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        mha.torch.softmax(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_masks(device, reentrant):
    model, x = Everything(device, 0.25), leaf(2, 5, 16, device=device)
    grads = []
    for function in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        function(x).square().sum().backward()
        grads.append(x.grad)
    assert_same(*grads)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    def calls(space, x):
        return [
            space.scaled_dot_product_attention(x, x.to(dtype), x, x[0]),
            space.layer_norm(x.to(dtype), [16], x[0, 0]),
            space.rms_norm(x, [16]),
            space.softmax(x.to(dtype), -1),
            space.linear(x, x[0], x[0, 0]),
        ]

    x = leaf(2, 16, 16, device=device)
    layer = mha.torch.TrainingLayer(16, 2, device=device)
    with torch.autocast(device, dtype):
        torch.testing.assert_close(calls(mha.torch, x), calls(functional, x), rtol=0.03, atol=0.03)
        out = layer(x)
    out.sum().backward()
    assert (out.dtype, layer.qkv_weight.grad.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(out.float(), layer(x), rtol=0.03, atol=0.03)


def test_threads(device):
    model = Everything(device)
    inputs = [torch.randn(2, 40, 16, device=device) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(model, inputs)), list(map(model, inputs)))


@pytest.mark.cuda
def test_two_streams_at_once():
    inputs = [torch.randn(1, 4, 1024, 64, device="cuda").half() for _ in range(2)]
    expected = [sdpa(x, x, x, is_causal=True) for x in inputs]
    streams, outputs = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000)
                late = x.clone()
                outputs.append(sdpa(late, late, late, is_causal=True))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[i % 2]) for i, out in enumerate(outputs))


@pytest.mark.cuda
def test_a_replayed_step_draws_the_masks_of_eager_steps():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        model, x = Everything("cuda", 0.25), leaf(2, 40, 16, device="cuda")

        def step():
            out = model(x)
            return [
                out.detach(),
                *torch.autograd.grad(out.square().sum(), [x, *model.parameters()]),
            ]

        torch.manual_seed(7)
        eager = [step() for _ in range(3)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        torch.manual_seed(7)
        for expected in eager:
            graph.replay()
            assert_same(captured, expected)
        assert not torch.equal(eager[0][0], eager[1][0])


@pytest.mark.cuda
def test_capture_needs_no_warm_up():
    x = torch.randn(3, 2, 333, 40, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sdpa(x, x, x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, sdpa(x, x, x))


@pytest.mark.cuda
def test_a_call_gets_the_scratch_that_it_could_do_without():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper cuts keys into parts")
    q, k = (torch.randn(1, 2, length, 64, device="cuda").half() for length in (64, 8192))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sdpa(q, k, k)
    assert torch.cuda.max_memory_allocated() - before > 8 * out.nbytes
    expected = functional.scaled_dot_product_attention(q, k, k)
    torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-2)
