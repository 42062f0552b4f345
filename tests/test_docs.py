"""The examples in the README and the manual run, and their links lead somewhere."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

import hessianfree as hf
from tests.processes.test_processes import mpiexec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.stem)
def test_examples_run(page, request):
    program = "\n".join(examples(page))
    if "mpi4py" in program:
        mpiexec(2, "-W", "error", "-c", program)
        return
    if "pycuda" in program:
        request.getfixturevalue("gpu")
    namespace = {}
    exec(compile(program, page.name, "exec"), namespace)
    assert "hf" in namespace or "HessianFree" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text(encoding="utf-8").partition("## Manual")[2]
    assert sorted(re.findall(r"\(docs/(.*?)\)", table)) == [page.name for page in PAGES[1:]]


def test_the_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "run `make api`"


def test_the_reference_is_complete():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"(?ms)^## (\S+)$(.*?)(?=^## |\Z)", text))
    assert {"hessianfree", "hessianfree.estimators", "hessianfree.pytorch"} <= set(sections)
    for module, section in sections.items():
        exported = importlib.import_module(module)
        for name in exported.__all__:
            if inspect.ismodule(value := getattr(exported, name)):
                assert value.__name__ in sections or not hasattr(value, "__all__")
            else:
                assert f"\n- **`{name}`**" in section
    for name in {*dir(hf.FFNet), *dir(hf.RNNet)}:
        assert name.startswith("_") or re.search(rf"  - `{name}\b", sections["hessianfree"])
    assert not re.findall(r"(?m)^ *- .*[^.\n]$", text), "these have no summary"
