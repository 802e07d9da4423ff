"""The attention block of a Llama-family model at inference: mha/layers/decode_layer.h."""

import dataclasses

from torch import Tensor

from mha.torch._attention import as_float32, as_int32
from mha.torch._cache import KVCache
from mha.torch._call import Fields, invoke
from mha.torch._linear import QuantizedWeight
from mha.torch._rotary import Rotation, rotation_fields


def _projection(name: str, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Fields:
    if isinstance(weight, Tensor):
        return {f"{name}.weight": weight, f"{name}.bias": bias}
    return {**weight.fields(f"{name}.quantized"), f"{name}.bias": bias}


@dataclasses.dataclass
class DecodeLayer:
    """Projection, rotation, append, causal attention and output projection in one call."""

    heads: int
    qkv_weight: Tensor | QuantizedWeight  # [(heads + 2 * kv_heads) * dim, hidden]
    out_weight: Tensor | QuantizedWeight  # [hidden, heads * dim]
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    rotation: Rotation | None = None
    scale: float | None = None  # None or 0 for 1 / sqrt(head size)
    window_left: int = 0
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    quantize_new_tokens: bool = False  # an 8-bit cache serves this call's own tokens too

    def __call__(
        self,
        x: Tensor,
        cache: KVCache,
        *,
        residual: Tensor | None = None,
        token_lengths: Tensor | None = None,
        token_offsets: Tensor | None = None,
        max_tokens: int = 0,
    ) -> Tensor:
        """x is [batch, hidden] or [batch, tokens, hidden], already normalised.

        Its tokens follow those in the cache, whose lengths the caller then advances.
        """
        out = x.new_empty(x.shape)
        fields = {
            "x": x,
            "residual": residual,
            "out": out,
            "heads": self.heads,
            "kv_heads": cache.k.shape[2],
            **_projection("qkv", self.qkv_weight, self.qkv_bias),
            **_projection("output", self.out_weight, self.out_bias),
            **cache.fields(),
            **(
                {"skip_rotation": True} if self.rotation is None else rotation_fields(self.rotation)
            ),
            "token_lengths": as_int32(token_lengths),
            "token_offsets": as_int32(token_offsets),
            "max_tokens": max_tokens,
            "compute_scales": cache.compute_scales,
            "quantize_new_tokens": self.quantize_new_tokens,
            "scale": self.scale,
            "window_left": self.window_left,
            "softcap": self.softcap,
            "alibi_slopes": as_float32(self.alibi_slopes),
            "sinks": as_float32(self.sinks),
        }
        invoke("mha_decode_layer_forward", fields)
        return out
