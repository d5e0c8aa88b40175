"""Results as Markdown tables and as a chart. A suite's results are the rows that `cases.measure` returns."""

import statistics

OURS = "tmajit"
KINDS = ("sustained", "burst")
# The suites that the chart shows, with what each is measured against.
CHARTED = {
    "matmul": "matmul, bf16 (cuBLAS)",
    "bias_gelu": "matmul + bias + GELU (cuBLASLt)",
    "float8": "matmul, fp8 (torch._scaled_mm)",
    "conv": "convolution (cuDNN)",
    "attention": "attention (cuDNN)",
    "causal_attention": "causal attention (cuDNN)",
    "grouped": "grouped matmul (torch._grouped_mm)",
    "grouped_with_index": "gathered grouped matmul (gather first)",
    "rows_by_index": "row gather, scatter-add (memory ceiling)",
    "square": "transpose, softmax, RMS norm (memory ceiling)",
}


def _kinds(row):
    return [kind for kind in KINDS if kind in row]


def _ratio(row, name, kind):
    """Speed over the baseline's, which is the row's first contender."""
    return next(iter(row[kind].values())) / row[kind][name]


def _mean(rows, name, kind):
    return statistics.geometric_mean(_ratio(row, name, kind) for row in rows)


def _line(cells):
    return "| " + " | ".join(cells) + " |"


def _table_row(row):
    baseline, *others = row["chosen"]
    rates = [row["work"] / row[kind][baseline] / 1e6 for kind in _kinds(row)]
    cells = [row["label"], " / ".join(f"{rate:.3g}" if rate < 100 else f"{rate:.0f}" for rate in rates)]
    for name in others:
        choice = f" ({row['chosen'][name]})" if row["chosen"][name] else ""
        cells.append(" / ".join(f"{_ratio(row, name, kind):.3f}" for kind in _kinds(row)) + choice)
    return _line(cells)


def table(rows):
    (baseline, *others), kinds = rows[0]["chosen"], _kinds(rows[0])
    units = " or ".join(dict.fromkeys(row["unit"] for row in rows))
    means = [" / ".join(f"{_mean(rows, name, kind):.3f}" for kind in kinds) for name in others]
    header = _line([f"Case, {' / '.join(kinds)}", f"{baseline}, {units}", *others])
    rule = "|---" * (2 + len(others)) + "|"
    return "\n".join([header, rule, *map(_table_row, rows), _line(["Geometric mean", "", *means])])


def draw_chart(suites, card, path):
    import matplotlib
    from matplotlib.figure import Figure

    bars = [(title, suites[name], OURS) for name, title in CHARTED.items() if name in suites]
    if "matmul" in suites:
        bars.insert(1, ("the same in Triton", suites["matmul"], "Triton"))
    figure = Figure(figsize=(9.5, 1.4 + 0.36 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for position, (_, rows, name) in enumerate(bars):
        colours = ("#1f5fa8", "#8ab6e6") if name == OURS else ("#777777", "#c4c4c4")
        for kind, shift, colour in zip(KINDS, (-0.2, 0.2), colours, strict=True):
            if kind in rows[0]:
                label = None if position else kind
                bar = axes.barh(position + shift, _mean(rows, name, kind), 0.38, color=colour, label=label)
                ink = "white" if shift < 0 else "black"
                axes.bar_label(bar, fmt="%.3f", label_type="center", fontsize=8, color=ink)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(bars)), [title for title, _, _ in bars])
    axes.invert_yaxis()
    axes.set_xlabel(f"Speed over the baseline in brackets, geometric mean\n{card}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
