"""What each target has, by the name in a module's `.target` (PTX ISA, "Target ISA Notes" of each instruction)."""

import re

_SHARED_BYTES = {80: 166_912, 86: 101_376, 87: 166_912, 89: 101_376, 120: 101_376, 121: 101_376}
_MOST_SHARED_BYTES = 232_448
_SINCE = {
    89: re.compile(r".*\.(e4m3|e5m2)"),
    90: re.compile(
        r"elect|stmatrix|griddepcontrol|setmaxnreg|mapa|barrier\.cluster|cp(\.reduce)?\.async\.bulk|fence\.proxy\.async"
        r"|mbarrier.*\.(try_wait|expect_tx)|(add|sub|mul|atom|red)\..*bf16|(atom|red)\..*\.v[248]\.|mma.*m16n8.*f64"
    ),
}


def _generation(target: str) -> int:
    found = re.match(r"sm_(\d+)", target)
    return int(found[1]) if found else max(_SINCE)


def shared_bytes(target: str) -> int:
    """Of one block."""
    return _SHARED_BYTES.get(_generation(target), _MOST_SHARED_BYTES)


def has_clusters(target: str) -> bool:
    return _generation(target) >= 90


def lacking_patterns(target: str) -> list[re.Pattern[str]]:
    """They match the opcodes that came after a target."""
    return [pattern for since, pattern in _SINCE.items() if _generation(target) < since]
