"""Copies of tensors that keep their strides, offsets and shared storage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import FakeTensor, is_transformed, is_wrapper, storage_id
from vkpass.compat.tracing import dynamic_marks
from vkpass.results import Undecidable

NewStorage = Callable[[list[Tensor]], Tensor]
"""Takes the tensors that share one storage, and returns a flat tensor to hold their copies."""

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALIGNMENT = 16
_CONTAINERS = (list, tuple, dict)


def is_strided(value: Any) -> bool:
    """A tensor that is a strided view of one storage."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or is_transformed(value))
        and (type(value) is Tensor or not is_wrapper(value))
    )


def is_real(value: Any) -> bool:
    """A strided tensor that is not a fake one."""
    return is_strided(value) and not isinstance(value, FakeTensor)


def is_packed(dtype: torch.dtype) -> bool:
    """True for two fp4 values in a byte, on which torch can do no arithmetic."""
    return dtype == torch.float4_e2m1fn_x2


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if not isinstance(value, _CONTAINERS):
        value = (value,)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, _CONTAINERS) and item:
            yield from tensors_in(item)


def by_storage(values: Iterable[Any]) -> dict[int, list[Tensor]]:
    groups: dict[int, list[Tensor]] = {}
    for value in values:
        if is_strided(value):
            groups.setdefault(storage_id(value), []).append(value)
    return groups


def whole_storage(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """All of a tensor's storage, as a flat tensor that shares it."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def view_like(flat: Tensor, tensor: Tensor) -> Tensor:
    """A view of `flat` with the layout of `tensor`. If `flat` is bytes, also with its dtype."""
    dtype = tensor.dtype if flat.dtype == torch.uint8 else flat.dtype
    view = torch.empty(0, dtype=dtype, device=flat.device)
    view.set_(flat.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def cloned_storage(group: list[Tensor]) -> Tensor:
    return whole_storage(group[0]).clone()


def copy_values(values: Sequence[Any], new_storage: NewStorage = cloned_storage) -> list[Any]:
    """Copies of the tensors among `values`, as autograd leaves. Other values are kept."""
    values = _with_overlaps_joined(values)
    with torch.no_grad():
        flats = {key: new_storage(group) for key, group in by_storage(values).items()}
        copies: dict[int, Tensor] = {}
        for value in values:
            if isinstance(value, Tensor) and id(value) not in copies:
                if is_strided(value):
                    data = view_like(flats[storage_id(value)], value)
                else:  # a weight that oneDNN or MKL has packed does not survive a copy
                    data = value.detach() if value.is_mkldnn else value.clone()
                copies[id(value)] = copy_autograd_flags(data, value)
    return [copies.get(id(value), value) for value in values]


def _with_overlaps_joined(values: Sequence[Any]) -> Sequence[Any]:
    """Put tensors in one storage if their own storages overlap, as NumPy views can."""
    real = [v for v in values if is_real(v) and not v.is_meta]
    if all(tensor.untyped_storage().resizable() for tensor in real):  # torch owns all the memory
        return values
    clusters: list[list[list[Tensor]]] = []
    reached = 0
    for group in sorted(by_storage(real).values(), key=lambda group: _addresses(group[0])):
        start, end = _addresses(group[0])
        if start >= reached or group[0].device != clusters[-1][0][0].device:
            clusters.append([])
        clusters[-1].append(group)
        reached = max(reached, end)
    joined = {}
    for groups in (groups for groups in clusters if len(groups) > 1):
        first = _addresses(groups[0][0])[0] // _ALIGNMENT * _ALIGNMENT
        length = max(_addresses(group[0])[1] for group in groups) - first
        flat = whole_storage(groups[0][0]).new_zeros(length + -length % _ALIGNMENT)
        for group in groups:
            start, end = (address - first for address in _addresses(group[0]))
            flat[start:end] = whole_storage(group[0])
            for tensor in group:
                shift, misaligned = divmod(start, tensor.element_size())
                if misaligned:
                    raise Undecidable("two inputs share memory that is not aligned for their dtype")
                view = flat.view(tensor.dtype).as_strided(
                    tensor.shape, tensor.stride(), shift + tensor.storage_offset()
                )
                joined[id(tensor)] = copy_autograd_flags(view.detach(), tensor)
    return [joined.get(id(value), value) for value in values]


def _addresses(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def copy_autograd_flags(data: Tensor, original: Tensor) -> Tensor:
    """Copy what Dynamo guards on besides layout: being a parameter, gradients and dynamic marks."""
    if isinstance(original, torch.nn.Parameter):
        data = torch.nn.Parameter(data, requires_grad=original.requires_grad)
    elif original.requires_grad:
        data.requires_grad_()
    if vars(original):
        vars(data).update(dynamic_marks(original))
    return data


def as_words(tensor: Tensor) -> Tensor:
    """The bits of each element, as integers."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_WORDS[tensor.element_size()])


def same_bits(left: Tensor, right: Tensor) -> bool:
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    if left.is_mkldnn or right.is_mkldnn:
        address = torch.ops.mkldnn.data_ptr
        return left.layout == right.layout and address(left) == address(right)
    return left.is_meta or torch.equal(as_words(left), as_words(right))


def same_tensor_contents(left: Tensor, right: Tensor) -> bool:
    """True if either could be a copy of the other: in layout, in storage size and in bits."""
    if not (is_strided(left) and is_strided(right)):
        return False
    layouts = [
        (t.stride(), t.storage_offset(), t.untyped_storage().nbytes()) for t in (left, right)
    ]
    return layouts[0] == layouts[1] and same_bits(left, right)


def is_uniform(tensor: Tensor) -> bool:
    """True if all elements are equal, as in a tensor that nothing has filled in yet."""
    words = as_words(tensor.detach()).flatten()
    return bool((words == words[:1]).all())


def extent(sizes: Sequence[int], strides: Sequence[int], offset: int) -> int:
    """The number of elements that a storage needs for this layout."""
    if 0 in sizes:
        return offset
    return offset + 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))


def covered_bytes(tensors: Sequence[Tensor]) -> Tensor:
    """A mask of the bytes that these tensors occupy in their one storage."""
    mask = torch.zeros_like(whole_storage(tensors[0]), dtype=torch.bool)
    for tensor in tensors:
        width = tensor.element_size()
        strides = [*(step * width for step in tensor.stride()), 1]
        mask.as_strided([*tensor.shape, width], strides, tensor.storage_offset() * width).fill_(1)
    return mask
