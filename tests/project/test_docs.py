"""Runs the code in the manual and the examples, and follows the manual's links."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tmajit.backends import cuda
from tmajit.passes.pipeline import PASSES

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
LESSONS = ["matmul", "convolution", "split_k", "embedding"]


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def program_of(page):
    """The page's Python blocks, each at its own line numbers. A block marked `gpu` needs one."""
    lines, running = [], False
    for line in page.read_text().splitlines():
        is_fence = line.startswith("```")
        lines.append(line if running and not is_fence else "")
        if is_fence:
            running = line == "```python" or (line == "```python gpu" and cuda.available())
    return "\n".join(lines)


def output_shown_by(page):
    """The lines of its `output` blocks: parts of what the page's code prints, in order."""
    blocks = re.findall(r"^```output\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [line for block in blocks for line in block.splitlines()]


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page).strip()], ids=name_of)
def test_code_runs(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / f"{page.stem}.py"
    script.write_text(program_of(page))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    for line in output_shown_by(page):
        assert line in printed
        printed = printed.partition(line)[2]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_architecture_page_lists_every_pass_in_order_with_its_file():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)/(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    modules = {name: f"tmajit.passes.{folder}.{file}" for name, folder, file in rows}
    assert list(modules) == list(PASSES)
    assert all(modules[name] == function.__module__ for name, function in PASSES.items() if name != "plan")


@pytest.mark.parametrize("name", LESSONS)
def test_lesson_runs_as_a_script(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert " plan\n" in capsys.readouterr().out


def test_gpt2_example_names_a_bad_file(tmp_path, monkeypatch, capsys):
    (tmp_path / "weights").write_text("not safetensors")
    monkeypatch.setattr(sys, "argv", ["gpt2_mlp.py", "--weights", str(tmp_path / "weights")])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples" / "gpt2_mlp.py"), run_name="__main__")
    assert "cannot read the weights" in capsys.readouterr().err
