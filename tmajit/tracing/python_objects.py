"""Where each kind of Python object keeps its state, and how to look at it without running the user's code."""

import array
import enum
import functools
import gc
import io
import mmap
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from tmajit.language.core.code_origin import ARRAY_LIBRARIES, Origin, is_within, origin_of_class

ABSENT: Any = object()
ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
BOUND_METHODS = (MethodType, BuiltinFunctionType, MethodWrapperType)
CACHED_FUNCTION = type(functools.cache(abs))

_HEAP_TYPE = 1 << 9
_FEW = 64  # items, up to which it is quickest to take them one by one
_WRAPPERS = (*BOUND_METHODS, CACHED_FUNCTION, functools.partial, SimpleNamespace, ContextVar, weakref.ref)
# The native objects of these modules, such as locks and random generators, hold nothing that a kernel depends on.
_STATELESS = ("_thread", "_multiprocessing", "_random", "_struct", "_contextvars", "re", "types", "typing")


class Nature(enum.Enum):
    VALUE = enum.auto()  # it cannot change, and an equal one would do as well
    TRACED = enum.auto()  # a tile, or another object of the language's
    PLAIN = enum.auto()  # its state is its attributes
    CONTAINER = enum.auto()  # it has items as well
    WRAPPER = enum.auto()  # native code uses what it refers to, as with a bound method or a view of a dict
    ITERATOR = enum.auto()
    DATA = enum.auto()  # an array, a buffer, or any other object whose state only native code sees


INERT = (Nature.VALUE, Nature.TRACED)


class _Kind(NamedTuple):
    nature: Nature
    native_position: int  # in the MRO; the class itself would keep its entry in `_kinds` alive


_kinds: dict[int, tuple[_Kind, weakref.ref[type]]] = {}


def _kind(class_: type) -> _Kind:
    key = id(class_)
    if key not in _kinds:
        position = next(position for position, base in enumerate(class_.__mro__) if _is_native(base))
        kind = _Kind(_nature(class_, class_.__mro__[position]), position)
        _kinds[key] = kind, weakref.ref(class_, functools.partial(_kinds.pop, key))
    return _kinds[key][0]


def _is_native(class_: type) -> bool:
    return not class_.__flags__ & _HEAP_TYPE or any(
        type(member) in (WrapperDescriptorType, MethodDescriptorType) and member.__objclass__ is class_
        for member in vars(class_).values()
    )


def _nature(class_: type, base: type) -> Nature:
    ours = [each for each in class_.__mro__ if origin_of_class(each) is Origin.OURS]
    if any(not is_within(each.__module__, ("tmajit.ir", "tmajit.runtime")) for each in ours):
        return Nature.TRACED
    if class_ in ATOMS or (is_within(class_.__module__, ("tmajit.ir",)) and base is object):
        return Nature.VALUE
    if base in ATOMS or base is slice or issubclass(base, type | ModuleType | FunctionType | FrameType):
        return Nature.PLAIN
    if is_array_class(class_):
        return Nature.PLAIN if is_within(class_.__module__, ("jax", "jaxlib")) else Nature.DATA  # JAX's never change
    if base is object:
        is_sealed = origin_of_class(class_) is Origin.SEALED and is_within(class_.__module__, ARRAY_LIBRARIES)
        return Nature.WRAPPER if is_sealed else Nature.PLAIN
    if issubclass(base, bytearray | array.array | memoryview | mmap.mmap | np.void):
        return Nature.DATA
    if issubclass(base, Mapping | Sequence | Set):
        return Nature.CONTAINER
    if issubclass(base, _WRAPPERS):
        return Nature.WRAPPER
    if issubclass(base, Iterator):
        return Nature.ITERATOR
    if base.__eq__ is not object.__eq__ and base.__hash__ is not None:
        return Nature.VALUE if class_ is base else Nature.PLAIN
    if base.__module__ == "builtins" and not base.__flags__ & _HEAP_TYPE:
        return Nature.WRAPPER
    is_stateless = any(is_within(each.__module__, (*_STATELESS, *ARRAY_LIBRARIES)) for each in (class_, base))
    return Nature.PLAIN if is_stateless or vars(base).keys() & {"__call__", "__get__"} else Nature.DATA


def is_array_class(class_: type) -> bool:
    return hasattr(class_, "__dlpack__") or hasattr(class_, "__cuda_array_interface__")


def nature_of(thing: object) -> Nature:
    known = _kinds.get(id(type(thing)))  # without a call, as most instructions come here
    return (known[0] if known else _kind(type(thing))).nature


def is_inert(thing: object) -> bool:
    """Whether it can neither change nor lead to anything that can."""
    return type(thing) in ATOMS or thing is ABSENT or nature_of(thing) in INERT


def native_base(class_: type) -> Any:
    """The first class in the MRO that is not written in Python."""
    return class_.__mro__[_kind(class_).native_position]


def is_method(thing: Any) -> bool:
    """A native function has a `__self__` as well: its module, or pybind11's record of it."""
    if type(thing) not in BOUND_METHODS or thing.__self__ is None:
        return False
    owner = type(thing.__self__)
    return not (issubclass(owner, ModuleType) or owner.__name__.startswith(("PyCapsule", "pybind11_")))


def owner_of(function: Any) -> Any:
    return function.__self__ if is_method(function) else ABSENT


def name_of(function: object) -> str:
    name = attempt(getattr, function, "__name__")
    return name if isinstance(name, str) else ""


def module_of(function: Any) -> str:
    module = attempt(getattr, function, "__module__")
    if isinstance(module, str):
        return module
    return native_base(type(function.__self__ if is_method(function) else function)).__module__


def is_among(thing: object, things: Iterable[object]) -> bool:
    """By identity, since `==` could run the user's code."""
    return any(thing is each for each in things)


def is_value(thing: Any) -> bool:
    class_ = type(thing)
    if class_ in ATOMS:
        return True
    if class_ is slice:
        return is_value((thing.start, thing.stop, thing.step))
    if issubclass(class_, tuple | frozenset) and native_base(class_) is class_:
        return ATOMS.issuperset(map(type, thing)) or all(map(is_value, thing))
    return nature_of(thing) is Nature.VALUE


def same_value(new: Any, old: Any) -> bool:
    """Tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for NaN."""
    if type(new) is not type(old):
        return False
    if isinstance(old, tuple):
        return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(same_value, new, old)))
    if isinstance(old, int | str | bytes):
        return new == old
    return new is old or (repr(new) == repr(old) and bool(new == old or old != old))


def attempt(function: Callable[..., object], /, *arguments: object, **keywords: object) -> Any:
    try:
        return function(*arguments, **keywords)
    except Exception:
        return ABSENT


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def class_member(class_: type, name: str, skipped: int = 0) -> Any:
    for base in class_.__mro__[skipped:]:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def own_member(thing: Any, name: str) -> Any:
    """What the object itself holds under that name."""
    if issubclass(type(thing), type):
        return class_member(thing, name)
    member = class_member(type(thing), name)
    if type(member) is MemberDescriptorType:
        return attempt(member.__get__, thing)
    return object.__getattribute__(thing, "__dict__").get(name, ABSENT) if type(thing).__dictoffset__ else ABSENT


def contents(thing: Any) -> tuple[Any, ...]:
    """What native code can read in it. Raises if that cannot be seen, or not without waiting for a GPU."""
    base, nature = native_base(type(thing)), nature_of(thing)
    if nature is Nature.CONTAINER:
        return (*base.keys(thing), *base.values(thing)) if issubclass(base, Mapping) else tuple(base.__iter__(thing))
    if is_among(thing, (sys.stdout, sys.stderr)) or (issubclass(type(thing), io.IOBase) and not thing.readable()):
        return ()
    if nature is Nature.DATA:
        return _data(thing)
    if nature is Nature.ITERATOR:
        raise TypeError("an iterator's position cannot be read")
    return parts(thing)


def parts(thing: Any) -> tuple[Any, ...]:
    """The objects that native code can get out of it."""
    nature = nature_of(thing)
    if nature is Nature.CONTAINER or (type(thing) is np.ndarray and thing.dtype == object):
        return contents(thing)
    if nature not in (Nature.WRAPPER, Nature.ITERATOR) or type(thing) is GeneratorType:
        return ()
    if type(thing) is ContextVar:
        return (attempt(thing.get),)
    if issubclass(type(thing), weakref.ref):
        return (weakref.ref.__call__(thing),)
    if type(thing) in BOUND_METHODS:
        return (thing.__self__, getattr(thing, "__func__", None)) if is_method(thing) else ()
    if native_base(type(thing)) in (object, SimpleNamespace):
        return (getattr(thing, "__dict__", None),)
    return tuple(each for each in gc.get_referents(thing) if each is not type(thing))


def _data(thing: Any) -> tuple[Any, ...]:
    if isinstance(thing, np.ma.MaskedArray):
        return *_data(thing.data), np.ma.getmaskarray(thing).tobytes()
    if isinstance(thing, np.ndarray):
        return thing.dtype, thing.shape, *(thing.flat if thing.dtype == object else [thing.tobytes()])
    torch = sys.modules.get("torch")
    if torch and isinstance(thing, torch.Tensor):
        if not thing.is_cpu:
            raise TypeError("the tensor is on a device")
        if thing.numel() <= _FEW:
            return thing.dtype, thing.shape, repr(thing.tolist())
        dense = thing.detach().resolve_conj().resolve_neg().contiguous()
        return thing.dtype, thing.shape, dense.view(-1).view(torch.uint8).numpy().tobytes()
    return (memoryview(thing).tobytes(),)


def within(*things: object) -> Iterator[Any]:
    """They, and all that native code can get out of them at any depth, without values, tiles and plain tuples."""
    seen: dict[int, Any] = {}
    waiting = list(things)
    while waiting:
        thing = waiting.pop()
        if is_inert(thing) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if type(thing) is not tuple:
            yield thing
        inner = thing if type(thing) is tuple else parts(thing)
        if len(inner) < _FEW or any(_kind(class_).nature not in INERT for class_ in set(map(type, inner))):
            waiting.extend(inner)
