"""A C call whose argument structs are filled in once, and then only given addresses.

Filling a struct through ctypes takes longer than many kernels run. Shapes, strides and options
repeat, so a `Call` keeps the finished bytes and the places where the addresses go.
"""

import ctypes
import functools
import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from mha import capi
from mha._errors import InvalidArgumentError, UnsupportedError
from mha.torch import _context

# A struct's fields by name, with dots for nested ones: {"x": tensor, "rng.site": 3}. None and
# missing fields are zero.
Fields = Mapping[str, Any]

LATE = object()  # the value of a 64-bit field that is given with each call, like an address

DTYPES: dict[torch.dtype, int] = {
    torch.float32: capi.MHA_F32,
    torch.float16: capi.MHA_F16,
    torch.bfloat16: capi.MHA_BF16,
    torch.int32: capi.MHA_I32,
    torch.int64: capi.MHA_I64,
    torch.int8: capi.MHA_I8,
    torch.uint8: capi.MHA_U8,
    torch.bool: capi.MHA_BOOL,
}

_VIEW = struct.Struct("Pii4q4q")  # mha_tensor, whose layout never changes
_WORD = 8
_MAX_CACHED = 4096


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise UnsupportedError(f"{name} is {dtype}; mha computes in float32, float16 and bfloat16")
    return DTYPES[dtype]


def nested(name: str, fields: Fields) -> Fields:
    """A struct's fields as those of the member `name` of another."""
    return {f"{name}.{field}": value for field, value in fields.items() if value is not None}


def _view_bytes(name: str, tensor: Tensor) -> bytes:
    rank = tensor.dim()
    if rank > capi.MHA_MAX_RANK:
        raise InvalidArgumentError(f"{name} has {rank} axes, expected at most {capi.MHA_MAX_RANK}")
    rest = (0,) * (capi.MHA_MAX_RANK - rank)
    dtype = dtype_code(name, tensor.dtype)
    return _VIEW.pack(0, dtype, rank, *tensor.shape, *rest, *tensor.stride(), *rest)


def _scalar_bytes(name: str, kind: Any, value: Any) -> bytes:
    converted = kind(value)
    if isinstance(converted.value, int) and converted.value != value:  # ctypes wraps round
        raise InvalidArgumentError(f"{name} is {value}, which does not fit its C type")
    return bytes(converted)


@functools.cache
def _locate(kind: Any, name: str) -> tuple[list[tuple[int, Any]], int, Any]:
    """The pointers on the way to a field, as (offset, target type), then its offset and type."""
    hops, offset = [], 0
    for part in name.split("."):
        if issubclass(kind, ctypes._Pointer):
            kind = kind._type_
            hops.append((offset, kind))
            offset = 0
        offset += getattr(kind, part).offset
        kind = dict(kind._fields_)[part]
    return hops, offset, kind


@functools.cache
def _bind(name: str) -> tuple[Any, list[Any]]:
    """The function as one that takes addresses, and the types of its structs."""
    kinds = [pointer._type_ for pointer in capi.function(name).argtypes[1:]]
    function = capi.library()[name]
    function.argtypes = [ctypes.c_void_p] * (1 + len(kinds))
    return function, kinds


class Arguments:
    """The bytes of some structs, and of those they point to, in one block."""

    def __init__(self, kinds: Sequence[Any], structs: Sequence[Fields]) -> None:
        self._bytes = bytearray()
        self._links: dict[int, int] = {}  # the word that holds a pointer -> its target's offset
        self._slots: list[int] = []  # the words that change from call to call
        self._starts = [self._append(kind) for kind in kinds]
        self.late_names: list[tuple[int, str]] = []  # (struct, field) for each slot
        for index, (kind, fields) in enumerate(zip(kinds, structs, strict=True)):
            for name, value in fields.items():
                if value is not None:
                    self._set(index, kind, name, value)
        self._words = array("Q", self._bytes)

    def fill(self, late: Iterable[int]) -> tuple["array[int]", list[int]]:
        """A fresh block, and the address of each struct in it."""
        words = self._words[:]
        base = words.buffer_info()[0]
        for slot, value in zip(self._slots, late, strict=True):
            words[slot] = value
        for slot, target in self._links.items():
            words[slot] = base + target
        return words, [base + start for start in self._starts]

    def _append(self, kind: Any) -> int:
        start = len(self._bytes)
        self._bytes += bytes(-(-ctypes.sizeof(kind) // _WORD) * _WORD)
        return start

    def _set(self, index: int, kind: Any, name: str, value: Any) -> None:
        offset = self._starts[index]
        hops, last, kind = _locate(kind, name)
        for pointer, target in hops:
            word = (offset + pointer) // _WORD
            if word not in self._links:
                self._links[word] = self._append(target)
            offset = self._links[word]
        offset += last
        if kind is capi.mha_tensor and not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
        if isinstance(value, Tensor) or value is LATE:
            self._slots.append(offset // _WORD)
            self.late_names.append((index, name))
        if isinstance(value, Tensor):
            content = _view_bytes(name, value) if kind is capi.mha_tensor else b""
            if not content and kind is not ctypes.c_void_p:
                raise TypeError(f"{name} is a tensor, expected a number")
        else:
            content = b"" if value is LATE else _scalar_bytes(name, kind, value)
        self._bytes[offset : offset + len(content)] = content


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> Tensor:
    """torch.empty_strided as Inductor's code calls it, without the dispatcher: twice as quick."""
    shortcuts: Any = torch._C._dynamo.guards
    if device == _context.CPU:
        tensor: Tensor = shortcuts._empty_strided_cpu(shape, strides, dtype)
    elif device == torch._C._cuda_getDevice():
        tensor = shortcuts._empty_strided_cuda(shape, strides, dtype)
    else:
        tensor = torch.empty_strided(
            shape, strides, dtype=dtype, device=torch.device("cuda", device)
        )
    return tensor


def _common_device(structs: Sequence[Fields]) -> int:
    tensors = [(n, t) for fields in structs for n, t in fields.items() if isinstance(t, Tensor)]
    first, device = tensors[0][0], tensors[0][1].device
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{first} is on {device}, expected the CPU or a CUDA device")
    for name, tensor in tensors:
        if tensor.device != device:
            raise InvalidArgumentError(f"{name} is on {tensor.device}, expected {first}'s {device}")
    return tensors[0][1].get_device()


class Call:
    """`function(ctx, &structs...)`, for tensors laid out like those in `structs`."""

    def __init__(self, function: str, *structs: Fields) -> None:
        self._function, kinds = _bind(function)
        self.arguments = Arguments(kinds, structs)
        self.device = _common_device(structs)
        self._scratch_bytes = 0
        # On a GPU, a call that is offered too little may take a slower way and not complain.
        self._is_measured = self.device == _context.CPU

    def __call__(self, late: Iterable[int]) -> None:
        """Runs with these addresses and LATE values, in the order of the fields."""
        context = _context.current(self.device)
        _block, structs = self.arguments.fill(late)
        if not self._is_measured:
            self._measure(context.handle, structs)
        status = self._run(context, structs)
        # A shortfall is found before any launch. Other addresses may need more than those measured.
        if status == capi.MHA_OUT_OF_MEMORY:
            self._measure(context.handle, structs)
            status = self._run(context, structs)
        if status == capi.MHA_OK and self.device == _context.CPU:
            status = capi.mha_context_synchronize(context.handle)
        if status:
            capi.check(context.handle, status)

    def _run(self, context: _context.Context, structs: list[int]) -> int:
        address, size = 0, self._scratch_bytes  # Read once: another thread may raise it.
        if size:
            scratch = empty((size,), (1,), torch.uint8, self.device)
            address = scratch.data_ptr()
        context.wrap_scratch(address, size)
        status: int = self._function(context.handle, *structs)
        return status

    def _measure(self, ctx: int, structs: list[int]) -> None:
        capi.check(ctx, capi.mha_scratch_begin_measuring(ctx))
        try:
            status = self._function(ctx, *structs)
        finally:
            needed = capi.mha_scratch_end_measuring(ctx)
        capi.check(ctx, status)
        self._scratch_bytes = max(self._scratch_bytes, needed)
        self._is_measured = True


_Value = TypeVar("_Value")


def remember(cache: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    """Adds to a cache, which starts afresh when ever-changing shapes have filled it."""
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value
    return value


_calls: dict[Any, Call] = {}


def invoke(function: str, fields: Fields) -> None:
    """Calls `function(ctx, &args)`, for an operation that has no gradient."""
    key: list[Any] = [function, *fields]
    addresses = []
    for value in fields.values():
        if isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype, value.device))
            addresses.append(value.data_ptr())
            if value.requires_grad and torch.is_grad_enabled():
                raise UnsupportedError(f"{function} has no gradient: call it under torch.no_grad()")
        else:
            key.append(value)
    call = _calls.get(tuple(key)) or remember(_calls, tuple(key), Call(function, fields))
    call(addresses)
