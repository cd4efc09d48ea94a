"""Every `python` block of the README and the docs runs, and so does every notebook."""

import ctypes.util
import json
import re
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

import jaxpg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
*NOTEBOOKS, ROBOT_NOTEBOOK = sorted(ROOT.glob("notebooks/*.ipynb"))


def read_code_blocks(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


@pytest.mark.filterwarnings("ignore:the best .* edge", "ignore::DeprecationWarning:(flax|equinox)")
@pytest.mark.filterwarnings("ignore::FutureWarning:mujoco.mjx")
@pytest.mark.parametrize(
    "path",
    [
        *filter(read_code_blocks, PAGES),
        *(pytest.param(x, marks=pytest.mark.slow) for x in NOTEBOOKS),
    ],
    ids=lambda path: path.name,
)
def test_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXPG_QUICK", "1")
    pyplot.close("all")
    namespace = {"__name__": __name__}
    for block in read_code_blocks(path):
        if re.search("import gymnax|MinAtar", block) and not find_spec("gymnax"):
            continue
        with jax.numpy_rank_promotion("allow" if "mjx" in block else "raise"):  # MJX relies on it.
            exec(compile(block, path.name, "exec"), namespace)
    if path in NOTEBOOKS:
        assert 0 < len(pyplot.get_fignums()) == path.read_text("utf-8").count('"image/png"')


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_the_robots_notebook_runs(python):
    """MuJoCo chooses its OpenGL on import, so this needs a separate process."""
    script = "\n".join([*read_code_blocks(ROBOT_NOTEBOOK), "assert video.frames.std(0).max() > 10"])
    process = python("-c", script, JAXPG_QUICK="1", MUJOCO_GL="osmesa")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "data:image/gif" in ROBOT_NOTEBOOK.read_text("utf-8")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text("utf-8")):
        target_path = path.parent / target if target else path
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


def test_the_api_reference_lists_every_public_name():
    pages = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/api/*.md"))
    assert set(re.findall(r"^::: jaxpg\.(\w+)", pages, re.M)) >= set(jaxpg.__all__)
