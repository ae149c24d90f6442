"""A second device without a GPU. Its tensors are computed on the CPU, refuse to mix with the CPU's, and count waits.

A wait is whatever would make the host stand by for a GPU: reading a value, a shape that depends on values, and a
blocking copy in either direction. The device cannot be removed, so `install` it in a process of its own. torch has
only private names for a backend in Python.
"""

import os
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, KIND = torch.ops.aten, "remote"
WAITS = Counter()  # by operation
READS = (
    "_local_scalar_dense is_nonzero equal nonzero masked_select masked_scatter_backward _unique2 unique_dim bincount"
)
READS += " unique_consecutive unique_dim_consecutive repeat_interleave"
INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=f"{KIND}:0", **layout)
        self.inner = inner
        return self

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    name, target = func.overloadpacket.__name__, kwargs.get("device")
    tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    is_here = any(isinstance(it, Remote) for it in tensors)
    ends_here = target.type == KIND if target else isinstance(args[0], Remote) if name == "copy_" else is_here
    if not is_here and not ends_here:
        return func(*args, **kwargs)
    strays = [it for it in tensors if not isinstance(it, Remote) and it.ndim]  # a GPU takes a lone number from the CPU
    if name in ("_to_copy", "copy_"):
        is_blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
        assert is_blocking or ends_here, "a copy to the host that does not wait can be read before it is whole"
        WAITS[name] += is_blocking and isinstance(tensors[-1], Remote) != ends_here
    elif name in INDEXING:
        assert isinstance(args[0], Remote), "the host's tensor is indexed by the device's"
        WAITS[name] += bool(strays) or any(it is not None and it.dtype == torch.bool for it in args[1])
    else:
        assert not strays or target, f"{func} mixes two devices"
        WAITS[name] += name in READS.split()
    inner = tree_map(lambda it: it.inner if isinstance(it, Remote) else it, (args, kwargs))
    result = func(*inner[0], **inner[1] | ({"device": torch.device("cpu")} if target else {}))
    if not ends_here:
        return result
    wrapped = tree_map(lambda it: Remote(it) if isinstance(it, torch.Tensor) else it, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if is_here else wrapped


class Making(TorchDispatchMode):
    """Tensors that are made on the device, or sent to it, have no `Remote` among their inputs."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def copy_from(source, target, non_blocking=False):
    WAITS["tensor"] += not non_blocking
    target.inner.copy_(source)
    return target


def install():
    module = SimpleNamespace(
        **dict.fromkeys(("is_available", "is_initialized", "device_count"), lambda: 1),
        **dict.fromkeys(("current_device", "_is_in_bad_fork", "manual_seed_all", "set_rng_state"), lambda *_: 0),
        get_rng_state=lambda *_: torch.get_rng_state(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    _setup_privateuseone_for_python_backend(KIND, module)
    torch.autograd.set_multithreading_enabled(False)
    # `torch.tensor(..., device=...)` passes by every mode, and goes straight to these two.
    torch.library.impl("aten::_copy_from", "PrivateUse1", copy_from)
    torch.library.impl(
        "aten::empty_strided",
        "PrivateUse1",
        lambda *shape, dtype, **_: Remote(torch.empty_strided(*shape, dtype=dtype)),
    )
    torch.accelerator.synchronize = lambda *_: WAITS.update(["synchronize"])
    torch.mps.is_available = lambda: False  # beside a Mac's GPU, the trainers wait for every copy
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that tied weights stay tied
    os.environ.update(ACCELERATE_TORCH_DEVICE=f"{KIND}:0", ACCELERATE_USE_CPU="false")
