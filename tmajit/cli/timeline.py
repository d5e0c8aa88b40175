"""A kernel's lanes as a table, a picture and a trace."""

import json
from collections import Counter
from html import escape

from tmajit.runtime.profiling import Lane

_WIDTH, _LABELS, _ROW, _MARGIN = 1100, 170, 30, 12
_WORK = "#4e79a7"
_COLOURS = ("#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#edc948", "#76b7b2", "#ff9da7", "#9c755f", "#bab0ac")


def summary(lanes: list[Lane]) -> str:
    lines = []
    for lane in lanes:
        total, waited = max(1, lane.end - lane.begin), Counter[str]()
        for wait in lane.waits:
            waited[wait.what] += wait.end - wait.begin
        shares = [f"work {1 - waited.total() / total:.0%}"]
        shares += [f"{what} {cycles / total:.0%}" for what, cycles in waited.most_common()]
        lines.append(f"{lane.name}: {total} cycles{' (cut short)' * lane.truncated}: {', '.join(shares)}")
    return "\n".join(lines)


def trace(lanes: list[Lane]) -> str:
    """In the Chrome trace format, which Perfetto opens. It shows a cycle as a nanosecond."""

    def event(thread: int, name: str, begin: int, end: int, **args: object) -> dict[str, object]:
        times = {"ts": begin / 1000, "dur": (end - begin) / 1000}
        return {"ph": "X", "pid": 1, "tid": thread, "name": name, "args": args, **times}

    events: list[dict[str, object]] = []
    for thread, lane in enumerate(lanes, start=1):
        events.append({"ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": {"name": lane.name}})
        resumed = lane.begin
        for wait in lane.waits:
            events.append(event(thread, "work", resumed, wait.begin))
            events.append(event(thread, f"wait for {wait.what}", wait.begin, wait.end, line=wait.line))
            resumed = wait.end
        events.append(event(thread, "work", resumed, lane.end))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def picture(lanes: list[Lane], title: str) -> str:
    """SVG: one row per lane, with its waits drawn over its work."""
    last = max([1, *(lane.end for lane in lanes)])
    scale = (_WIDTH - _LABELS - _MARGIN) / last
    kinds = dict.fromkeys(wait.what for lane in lanes for wait in lane.waits)
    colours = {what: _COLOURS[number % len(_COLOURS)] for number, what in enumerate(kinds)}

    def bar(row: int, begin: int, end: int, colour: str) -> str:
        x, width = _LABELS + begin * scale, (end - begin) * scale
        return f'<rect x="{x:.2f}" y="{row * _ROW}" width="{width:.2f}" height="{_ROW - 6}" fill="{colour}"/>'

    def text(x: float, row: int, words: str) -> str:
        return f'<text x="{x:.0f}" y="{row * _ROW + 17}">{escape(words)}</text>'

    shapes = [text(_MARGIN, 0, f"{title}: block 0, {last} cycles")]
    for row, lane in enumerate(lanes, start=1):
        shapes += [text(_MARGIN, row, lane.name), bar(row, lane.begin, lane.end, _WORK)]
        shapes += [bar(row, wait.begin, wait.end, colours[wait.what]) for wait in lane.waits]
    legend = [("work", _WORK), *((f"waits for {what}", colour) for what, colour in colours.items())]
    for number, (words, colour) in enumerate(legend):
        row, x = len(lanes) + 1 + number // 4, _LABELS + number % 4 * 230
        shapes += [f'<rect x="{x}" y="{row * _ROW + 5}" width="14" height="14" fill="{colour}"/>']
        shapes += [text(x + 20, row, words)]
    height = (row + 1) * _ROW
    font = 'font-family="sans-serif" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" {font}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
