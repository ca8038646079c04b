"""Every private name of PyTorch and Triton that trinorm uses, each with a public way round it.

They are shortcuts: most save host time, which bounds small calls. A release that lacks one costs only that time.
"""

import contextlib
import copy
import ctypes
import functools
import os
import pkgutil
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from trinorm.runtime.plan.driver import beside_captures
from trinorm.runtime.signals import raise_if_interruption

Result = TypeVar("Result")
# From the stream and the pointers' addresses.
DirectLaunch = Callable[[int, list[Any]], None]


def private(name: str, public: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return public


# Devices and memory

current_device = private("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = private(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_empty_on_current_gpu = private("torch._C:_dynamo.guards._empty_strided_cuda")


def allocator(like: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """New tensors like this one, in half of `torch.empty`'s host time. A GPU must be the current one."""
    if device.type == "cuda" and _empty_on_current_gpu:
        return functools.partial(_empty_on_current_gpu, tuple(like.shape), like.stride(), like.dtype)
    return functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=device)


_take_storage = private("torch._C:_set_storage_access_error_msg")


def withhold_values(tensor: Tensor, message: str) -> None:
    """Any use of them, from C++ too, then raises this message. Failing that, floats are NaN."""
    if _take_storage:
        _take_storage(tensor, message)
    elif tensor.is_floating_point():
        tensor.fill_(torch.nan)


# `os.environ` takes 0.7 µs to find that a name is missing.
_environment = private("os:environ._data")


def variable_reader(name: str) -> Callable[[], object]:
    """A function whose result is None while the variable is unset, and changes whenever it does."""
    if _environment is None:
        return functools.partial(os.environ.get, name)
    return functools.partial(_environment.get, os.environ.encodekey(name))


# The modules of the threads that pin a loader's memory and that wait for the compiler's processes.
TORCHS_BACKGROUND_THREADS = ("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker")


# Modes and transforms

may_autocast = private("torch._C:_is_any_autocast_enabled", lambda: True)
# Where the modes cannot be counted, every call shows itself to them as an operator.
dispatch_mode_count = private("torch._C:_len_torch_dispatch_stack", lambda: 1)
_jit_tracing_state = private("torch._C:_get_tracing_state", torch.jit.is_tracing)
_functorch_is_active = private("torch._C:_are_functorch_transforms_active")
_shows_dual_level = private("torch.autograd.forward_ad:_current_level") is not None
_has_autocast_rule = private("torch._C:_dispatch_has_kernel_for_dispatch_key")


def is_transformed(tensors: Iterable[Any]) -> bool:
    """Whether a call is under `torch.func`, forward-mode derivatives or `jit.trace`."""
    if _functorch_is_active and _shows_dual_level:
        return bool(_functorch_is_active() or forward_ad._current_level >= 0 or _jit_tracing_state())
    return bool(_jit_tracing_state()) or any(
        lacks_storage(tensor) or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if type(tensor) is Tensor
    )


def is_transformed_while_compiling() -> bool:
    return _functorch_is_active is not None and bool(_functorch_is_active())


def is_exporting() -> bool:
    """The compiler of some releases takes the public function for True in every trace."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return bool(torch.compiler.is_exporting() if flag is None else flag)


def is_operator(function: Any) -> bool:
    """Whether it is one of `torch.ops`."""
    return type(function).__module__ == "torch._ops"


def hidden_from_compiler(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compiler.disable`, which takes seconds to import the compiler. Until that, none follows any frame."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def constant_for_compiler(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which takes seconds to import the compiler, and only sets this mark."""
    function._dynamo_marked_constant = True
    return torch.compiler.assume_constant_result(function) if "torch._dynamo" in sys.modules else function


def lacks_storage(tensor: Tensor) -> bool:
    """True for the tensors of `vmap` and of batched gradients, which look plain."""
    try:
        tensor.untyped_storage()
    except RuntimeError as error:
        raise_if_interruption(error)
        return True
    return False


def is_tracers_own(tensor: Any) -> bool:
    """Whether this is a fake or functional tensor. Any other subclass gets the plain operations."""
    return type(tensor).__module__.startswith("torch._subclasses.")


_WIDENED_BY_AUTOCAST = _has_autocast_rule and {
    name: tuple(
        device
        for device in ("cpu", "cuda", "xpu", "mps")
        if private(f"torch._C:DispatchKey.Autocast{device.upper()}") is not None
        and _has_autocast_rule(f"aten::{name}", f"Autocast{device.upper()}")
    )
    for name in ("layer_norm", "rms_norm")
}


def autocast_widens(norm: str, device: torch.device) -> bool:
    """Whether the autocast that is on runs this function of `torch.nn.functional` in fp32. Releases differ."""
    if _WIDENED_BY_AUTOCAST:
        return device.type in _WIDENED_BY_AUTOCAST[norm]
    nothing = torch.empty(0, 1, dtype=torch.get_autocast_dtype(device.type), device=device)
    return bool(getattr(torch.nn.functional, norm)(nothing, (1,)).dtype == torch.float32)


# Autograd

_FunctionBase = private("torch._C:_FunctionBase")
_exclude_dispatch_key = private("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOGRAD_KEYS = [private(f"torch._C:DispatchKey.{name}") for name in ("AutogradFunctionality", "ADInplaceOrView")]
# Lets a backward pass free each saved tensor after its last use. It does nothing under `retain_graph=True`.
release_saved_tensors = private("torch._C:_FunctionBase.maybe_clear_saved_tensors", lambda ctx: None)


def apply_to_plain_tensors(function: Any) -> Callable[..., Any]:
    """`Function.apply` first looks for functorch's wrappers in each argument, and plain tensors have none."""
    is_known = _FunctionBase is not None and "apply" in vars(_FunctionBase)
    return super(torch.autograd.Function, function).apply if is_known else function.apply  # type: ignore[misc]


def with_autograd(function: Callable[[], Result], device: torch.device) -> Result:
    """Call with autograd on, even inside a custom operator, which runs below it."""
    if _exclude_dispatch_key is None or any(key is None for key in _AUTOGRAD_KEYS):
        return on_fresh_thread(function, device)
    has_threads = torch.autograd.is_multithreading_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        # That also turned autograd's threads on, which `on_fresh_thread` must not wait for.
        stack.enter_context(torch.autograd.set_multithreading_enabled(has_threads))
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(_exclude_dispatch_key(key, False))
        stack.enter_context(torch.enable_grad())
        return function()


# A joined thread and its OpenMP workers go on freeing their buffers, under a lock of MKL's that a child would inherit
# and wait for. Nothing says when they are done, so a fork waits this long after the join.
_TEARDOWN_SECONDS = 0.25
_teardown = types.SimpleNamespace(ends=0.0)
if sys.platform != "win32":
    os.register_at_fork(before=lambda: time.sleep(max(_teardown.ends - time.monotonic(), 0)))


def on_fresh_thread(function: Callable[[], Result], device: torch.device) -> Result:
    """Call on the caller's stream, but with none of its autocast, inference mode, hooks or dispatch keys."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def call() -> Result:
        # During a backward pass the caller is autograd's own thread for this GPU, which must not be waited for.
        torch.autograd.set_multithreading_enabled(False)
        if stream is not None:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)
        with beside_captures(device):
            return function()

    try:
        with ThreadPoolExecutor(1, thread_name_prefix="trinorm") as thread:
            return thread.submit(call).result()
    finally:
        _teardown.ends = time.monotonic() + _TEARDOWN_SECONDS


def register_tree(weights: Any, present: Callable[[Any], dict[str, Tensor]]) -> None:
    """Make a dataclass a pytree whose leaves are its `present` fields, so that `vmap` meets tensors alone."""
    name, pytree = f"trinorm.{weights.__name__}", private("torch.utils._pytree")
    if not (hasattr(pytree, "register_pytree_node") and hasattr(pytree, "GetAttrKey")):
        torch.export.register_dataclass(weights, serialized_type_name=name)
        return
    pytree.register_pytree_node(
        weights,
        lambda tree: (list(present(tree).values()), list(present(tree))),
        lambda tensors, names: weights(**dict(zip(names, tensors, strict=True))),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda tree: (
            [(pytree.GetAttrKey(field), tensor) for field, tensor in present(tree).items()],
            list(present(tree)),
        ),
    )


# Collectives. Their module loads slowly, and is loaded by the time that a DTensor exists.

_COLLECTIVES = "torch.distributed._functional_collectives"


def all_reduce(tensor: Tensor, mesh: Any, dim: int) -> Tensor:
    """The sum over one dimension of a mesh. The compiler can trace the private form."""
    collectives = sys.modules.get(_COLLECTIVES)
    if collectives is not None and hasattr(collectives, "all_reduce") and hasattr(collectives, "wait_tensor"):
        return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", (mesh, dim)))
    torch.distributed.all_reduce(tensor, group=mesh.get_group(dim))
    return tensor


def arrived(local: Any) -> Any:
    """A DTensor's local part, once any collective that fills it has finished."""
    return local.wait() if type(local).__module__ == _COLLECTIVES and hasattr(local, "wait") else local


# Triton

_CUDA_LAUNCHER = "triton.backends.nvidia.driver:CudaLauncher"


@functools.cache
def launch_hooks() -> Callable[[], bool]:
    """A function that tells whether anyone, such as Triton's profiler, listens to launches."""
    runtime = private("triton.knobs:runtime") or private("triton.compiler:CompiledKernel")
    if not hasattr(runtime, "launch_enter_hook"):
        return lambda: True

    def are_set() -> bool:
        entering, leaving = runtime.launch_enter_hook, runtime.launch_exit_hook
        return bool(getattr(entering, "calls", entering) or getattr(leaving, "calls", leaving))

    return are_set


_compiling = threading.local()


@contextlib.contextmanager
def without_printing_ptx() -> Iterator[None]:
    """When the assembler fails, Triton prints the whole kernel before it raises. Other threads' output is untouched."""
    compiler = private("triton.backends.nvidia.compiler")
    if compiler is not None:
        vars(compiler).setdefault("print", _print_unless_ours)
    try:
        _compiling.is_ours = True
        yield
    finally:
        _compiling.is_ours = False


def _print_unless_ours(*values: Any, **options: Any) -> None:
    if not (getattr(_compiling, "is_ours", False) and "please share the reproducer" in str(values)):
        print(*values, **options)


def build_launcher(compiled: Any) -> None:
    if launcher := private(_CUDA_LAUNCHER):
        launcher(compiled.src, compiled.metadata)


def direct_launch(compiled: Any, grid: Sequence[int], tail: Sequence[Any]) -> DirectLaunch | None:
    """Calls the C function that `compiled[grid](*pointers, *tail)` would end in. On another release it may raise."""
    return _calling(compiled.run.launch, compiled, grid, tail)


def launch_encoder(compiled: Any, grid: Sequence[int], tail: Sequence[Any]) -> Callable[..., Any] | None:
    """Like `direct_launch`, for tensor descriptors. It encodes them, and returns the C call without making it."""
    encode = compiled.run.launch
    cells = dict(zip(encode.__code__.co_freevars, encode.__closure__, strict=True))
    launcher = cells["launcher"].cell_contents
    cells["launcher"] = types.CellType(functools.partial(functools.partial, launcher))
    dry = types.FunctionType(encode.__code__, encode.__globals__, closure=tuple(cells.values()))
    return _calling(dry, compiled, grid, tail)  # type: ignore[no-any-return]


def _calling(function: Any, compiled: Any, grid: Sequence[int], tail: Sequence[Any]) -> Any:
    """Learns from a dry run which arguments the launcher's Python half puts before the kernel's."""
    # Triton 3.3 loads its back ends by their paths, so its class is not the one that an import gives.
    if private(f"{_CUDA_LAUNCHER}.__name__") != type(compiled.run).__name__:
        return None
    if getattr(compiled.run, "global_scratch_size", 0) or getattr(compiled.run, "profile_scratch_size", 0):
        return None
    seen: list[Any] = []
    dry, stream, argument = copy.copy(compiled.run), object(), object()
    dry.launch = lambda *arguments: seen.extend(arguments)
    dry(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, argument)
    x, y, z, seen_stream, *head, last = seen
    if seen_stream is stream and last is argument:
        return lambda stream, pointers: function(x, y, z, stream, *head, *pointers, *tail)
    if seen_stream is stream and last == (argument,):
        return lambda stream, pointers: function(x, y, z, stream, *head, (*pointers, *tail))
    return None


class DriverKernel(NamedTuple):
    """A loaded kernel and its parameters, as CUDA's driver takes them."""

    function: int
    threads: int
    shared_memory: int
    values: tuple[Any, ...]
    types: tuple[Any, ...]


_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


def is_plain_launch(compiled: Any) -> bool:
    """Whether it asks the driver for no cluster and no cooperative grid."""
    facts = compiled.metadata
    return facts.num_ctas == 1 and not getattr(facts, "launch_cooperative_grid", False)


def driver_kernel(compiled: Any, arguments: Sequence[Any]) -> DriverKernel:
    """For one that has a `direct_launch`. It may raise, and the caller must check the types against the binary."""

    def parameters(kind: Any, value: Any) -> list[tuple[Any, Any]]:
        if isinstance(kind, tuple):
            return [each for member in zip(kind, value, strict=True) for each in parameters(*member)]
        return [] if kind == "constexpr" else [(value, ctypes.c_uint64 if kind[0] == "*" else _C_TYPES[kind])]

    # Triton adds the address of a scratch buffer, and since 3.5 of another for its profiler.
    scratch = [(0, ctypes.c_uint64)] * (1 + hasattr(compiled.metadata, "profile_scratch_size"))
    values, types = zip(*parameters(tuple(compiled.src.signature.values()), arguments), *scratch, strict=True)
    return DriverKernel(compiled.function, 32 * compiled.metadata.num_warps, compiled.metadata.shared, values, types)


# Matrices of weights are two-dimensional, and every block reads them again, so they are left alone.
_COPIES = {"loads": r"[3-5]d\.shared::\w+\.global", "stores": r"[3-5]d\.global\.shared::cta"}
_POLICY = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"


def evicting_first(compiled: Any, copies: Sequence[str]) -> dict[str, str]:
    """Options that compile the kernel again so that L2 evicts its tensor "loads" or "stores" before other data.

    Gluon 3.6 cannot express that, so the hints are written into the PTX. Without them the results are the same.
    """
    cache_of = private("triton.runtime.cache:get_cache_manager")
    if cache_of is None or "ptx" not in compiled.asm or not hasattr(compiled.metadata, "ir_override"):
        return {}
    ptx = compiled.asm["ptx"]
    for kind in copies:
        instruction = rf"(@%p\d+ cp\.async\.bulk\.tensor\.{_COPIES[kind]}\S*)( [^;]*);"
        ptx = re.sub(instruction, rf"{{ {_POLICY} \1.L2::cache_hint\2, policy; }}", ptx)
    cache, name = cache_of(compiled.hash), f"evict_first_{'_'.join(copies)}.ptx"
    return {"ir_override": str(cache.get_file(name) or cache.put(ptx, name, binary=False))}


def reinterpreting(descriptor_type: Any) -> Any:
    """The method of Gluon's shared-memory descriptors that became public after Triton 3.6."""
    return getattr(descriptor_type, "reinterpret", None) or descriptor_type._reinterpret


def keeping_alive(descriptor_type: Any) -> Any:
    """Their method for a use that takes no instruction. On a release without it, the portable kernels serve."""
    return descriptor_type._keep_alive


def mend_leak_through(layout_type: Any) -> None:
    """Triton 3.9 never frees its layout classes. They lead to its compiler, which it then reports as leaked at exit.

    Python empties the modules that are still alive by then. So this keeps one that lies on the way alive.
    """
    layout_type._kept_by_trinorm = private("triton.experimental.gluon.language._semantic")


def aggregating(gluon: Any) -> Callable[[Any], Any]:
    """The decorator that makes a class of annotated fields and jit methods usable inside kernels."""

    def before_it_was_public(cls: Any) -> Any:
        def initialize(self: Any, *values: Any) -> None:
            for name, value in zip(cls.__annotations__, values, strict=True):
                setattr(self, name, value)

        initialize.__triton_builtin__ = True  # type: ignore[attr-defined]
        cls.__init__ = initialize
        return private("triton.language.core:_aggregate")(cls)

    return getattr(gluon, "aggregate", before_it_was_public)
