"""What a run-time loop or branch carries for one number or tile: its value, and what accompanies that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tmajit.ir import types
from tmajit.ir.core import Value
from tmajit.ir.dtypes import float32
from tmajit.language.core import padding, widening
from tmajit.language.core.lazy import Lazy, making_spares
from tmajit.language.core.operands import Shape, convert, kind_of, overflowed
from tmajit.language.core.promotion import Intent, Kind
from tmajit.language.core.tile import Operand, Tile


@dataclass(frozen=True)
class Hole:
    """A place in a pattern (see `merging`)."""

    kind: Kind
    shape: Shape
    has_wide: bool = False
    intent: Intent = Intent.BITS
    meets_padding: bool = False  # for a kind of scalar that seldom has any

    @staticmethod
    def of(x: Operand) -> "Hole":
        kind = kind_of(x)
        if not isinstance(x, Tile):
            return Hole(kind, (), has_wide=kind.dtype.is_float)
        if not kind.dtype.is_integer:
            return Hole(kind, x.shape, has_wide=bool(x.wide))._padded_if(bool(x.padding))
        return Hole(kind, x.shape, bool(x.wide) or kind.dtype.bits < 64, x.intent)._padded_if(bool(x.padding))

    def _padded_if(self, meets_padding: bool) -> "Hole":
        return replace(self, meets_padding=meets_padding and not self._expects_padding)

    def holding(self, *paths: "Hole") -> "Hole":
        """This type and shape, with what accompanies the values on these paths."""
        dtype, hole = self.kind.dtype, self._padded_if(any(path._has_padding for path in paths))
        if dtype.is_integer:
            has_wide = dtype.bits < 64 or any(path.has_wide for path in paths)
            return replace(hole, has_wide=has_wide, intent=max(path.intent for path in paths))
        keeps_digits = all(path.has_wide for path in paths if path.kind.dtype.is_float)
        return replace(hole, has_wide=dtype is float32 and keeps_digits)

    @property
    def type(self) -> types.Tile:
        return types.Tile(self.shape, self.kind.dtype)

    @property
    def _expects_padding(self) -> bool:
        """These always carry it, which spares a loop a second trace."""
        return bool(self.shape) or (self.kind.dtype.is_integer and not self.kind.weak)

    @property
    def _has_padding(self) -> bool:
        return self._expects_padding or self.meets_padding

    def parts(self) -> list["Hole"]:
        """One for each value that is carried."""
        wide = [Hole(Kind(widening.wide_dtype(self.kind.dtype)), self.shape)] if self.has_wide else []
        return [self, *wide, *([Hole(Kind(padding.STATE), self.shape)] if self._has_padding else [])]

    def values_of(self, x: Operand) -> list[Value]:
        values = [convert(overflowed(x) if self.has_wide else x, self.kind.dtype, self.shape)]
        with making_spares():
            if self.has_wide:
                wide = widening.widened(x, widening.wide_dtype(self.kind.dtype))
                values.append(convert(wide, wide.dtype, self.shape))
            if self._has_padding:
                values.append(padding.states(x, self.shape))
        return values

    def tile_of(self, values: Iterator[Value]) -> Tile:
        return Tile(
            next(values),
            self.kind.weak,
            wide=Lazy.of(next(values)) if self.has_wide else None,
            intent=self.intent,
            padding=Lazy.of(next(values)) if self._has_padding else None,
        )
