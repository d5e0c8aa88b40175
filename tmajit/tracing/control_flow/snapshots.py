"""What an object holds, kept in order to tell later whether it has changed, and on which line."""

import operator
from collections.abc import Sequence
from types import MemberDescriptorType

from tmajit.ir.errors import Location
from tmajit.language.core.code_origin import Origin, origin_of_class
from tmajit.language.core.context import user_location
from tmajit.tracing.python_objects import (
    ABSENT,
    CACHED_FUNCTION,
    Nature,
    attempt,
    contents,
    is_array_class,
    is_value,
    native_base,
    nature_of,
    same_value,
)


def _is_same(new: object, old: object) -> bool:
    return new is old or (is_value(old) and same_value(new, old))


def are_same(new: Sequence[object], old: Sequence[object]) -> bool:
    return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(_is_same, new, old)))


def _attributes_of(thing: object) -> dict[str, object]:
    variables = attempt(vars, thing)
    found: dict[str, object] = {"__class__": type(thing), **({} if variables is ABSENT else variables)}
    for base in type(thing).__mro__:
        if native_base(base) is not base and "__slots__" in vars(base):
            slots = (member for member in vars(base).values() if type(member) is MemberDescriptorType)
            found |= {slot.__name__: attempt(slot.__get__, thing) for slot in slots}
    return found


def _state_of(thing: object) -> tuple[dict[str, object], tuple[object, ...] | None]:
    """Its attributes, and its items if they can be seen. A cache, or a library's own object, has neither."""
    class_, nature = type(thing), nature_of(thing)
    if class_ in (list, dict):
        return {}, contents(thing)
    is_sealed = nature in (Nature.PLAIN, Nature.WRAPPER) and origin_of_class(class_) is Origin.SEALED
    if is_sealed or class_ is CACHED_FUNCTION:
        return {}, ()
    items = attempt(contents, thing)
    if items is ABSENT:  # the guards explain what to do about an array on the GPU
        items = () if is_array_class(class_) else None
    return _attributes_of(thing), items


class Snapshot:
    def __init__(self, holder: object, name: str = "") -> None:
        self.holder = holder
        self.name = name
        self.attributes, self.items = _state_of(holder)
        self.loc: Location | None = None  # of the latest operation that met it unchanged

    @property
    def parts(self) -> tuple[object, ...]:
        return (*self.attributes.values(), *(self.items or ()))

    def before_change(self) -> None:
        if self.loc is None or not self.difference():
            self.loc = user_location()

    def difference(self) -> str | None:
        """In words. A list may have other items, since those can be carried."""
        holder, kind = self.holder, type(self.holder).__name__
        if self.items is None:
            if nature_of(holder) is Nature.ITERATOR:
                return f"the iterator `{self.name}` advances"
            return f"the {kind} `{self.name}`, whose state cannot be seen, may change"
        if isinstance(holder, list) and len(holder) != len(self.items):
            return f"the list `{self.name}` changes length"
        if type(holder) is list:
            return None
        attributes, items = _state_of(holder)
        if name := _changed_key(attributes, self.attributes):
            return f"the attribute `{name}` is set"
        if isinstance(holder, list) or are_same(items or (), self.items):
            return None
        if isinstance(holder, dict) and "__builtins__" in holder:
            count = len(self.items) // 2
            old = dict(zip(map(str, self.items[:count]), self.items[count:], strict=True))
            return f"the global `{_changed_key(holder, old)}` is set"
        return f"the {kind} `{self.name}` changes"


def _changed_key(new: dict[str, object], old: dict[str, object]) -> str | None:
    return next((key for key in new | old if not _is_same(new.get(key, ABSENT), old.get(key, ABSENT))), None)
