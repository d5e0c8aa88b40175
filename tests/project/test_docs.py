"""Runs the code in the manual and the examples, and follows the manual's links."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tmajit.backends import cuda

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
LESSONS = ["matmul", "convolution", "split_k", "embedding"]


def name_of(page):
    return str(page.relative_to(ROOT))


def program_of(page):
    """The page's Python blocks, each at its own line numbers. A block marked `gpu` needs one."""
    lines, running = [], False
    for line in page.read_text().splitlines():
        is_fence = line.startswith("```")
        lines.append(line if running and not is_fence else "")
        if is_fence:
            running = line == "```python" or (line == "```python gpu" and cuda.available())
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page).strip()], ids=name_of)
def test_code_runs(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}.py"
    script.write_text(program_of(page))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
