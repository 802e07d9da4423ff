"""The cache and 4-bit weights."""

import pytest
import torch
from comparing import assert_same

import mha
from mha.torch import KVCache, QuantizedWeight, attention, quantized_linear


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0), (torch.int8, 0.02)])
def test_append_gather_and_attend(device, dtype, tolerance):
    cache = KVCache.allocate(2, 20, 2, 8, page_size=3, dtype=dtype, device=device)
    cache.page_ids = torch.randperm(14, device=device).int().view(2, 7)
    k, v = torch.randn(2, 2, 20, 2, 8, device=device)
    lengths = torch.tensor([20, 13], dtype=torch.int32, device=device)
    for start, counts in ((0, lengths.clamp(max=9)), (9, lengths - 9)):
        cache.append(k[:, start:], v[:, start:], token_lengths=counts)
        cache.lengths += counts
    k[1, 13:] = v[1, 13:] = 0
    stored = cache.gather(20)
    torch.testing.assert_close(stored, (k, v), rtol=0, atol=tolerance)
    q = torch.randn(2, 3, 4, 8, device=device)
    expected = attention(q, *stored, causal=True, key_lengths=lengths, window_left=11)
    assert_same(cache.attend(q, window_left=11), expected)


def test_a_bad_page_is_reported(device):
    cache = KVCache.allocate(1, 16, 1, 8, device=device)
    cache.page_ids += 1
    with pytest.raises(mha.InvalidArgumentError, match="page"):
        cache.append(*torch.ones(2, 1, 1, 1, 8, device=device))
        mha.torch.synchronize()


def test_inference_calls_refuse_to_lose_a_gradient():
    with pytest.raises(mha.UnsupportedError, match="no_grad"):
        quantized_linear(
            torch.ones(64, requires_grad=True), QuantizedWeight.quantize(torch.ones(4, 64), 32)
        )


def test_quantized_linear(device):
    weight, x = torch.randn(40, 128, device=device), torch.randn(2, 3, 128, device=device)
    packed = QuantizedWeight.quantize(weight, group_size=32)
    dense = packed.dequantize()
    assert (dense - weight).abs().max() <= (weight.max() - weight.min()) / 30
    gate, up = (x @ dense.T + weight[:, 0]).chunk(2, -1)
    out = quantized_linear(x, packed, weight[:, 0], residual=x[..., :20], gated=True)
    torch.testing.assert_close(
        out, torch.nn.functional.silu(gate) * up + x[..., :20], rtol=1e-4, atol=1e-3
    )


def test_awq(device):
    def pack(levels):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
        return (levels.unflatten(1, (-1, 8)) << shifts).sum(2).int().to(device)

    levels, zeros, scales = (
        torch.randint(16, (128, 16)),
        torch.randint(16, (2, 16)),
        torch.rand(2, 16),
    )
    packed = QuantizedWeight.from_awq(pack(levels), pack(zeros), scales.to(device))
    expected = (levels.view(2, 64, 16) - zeros[:, None]) * scales[:, None]
    assert_same(packed.dequantize().cpu(), expected.view(128, 16).T)
