"""The published pages, tables and figures match the records."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.common.spec_files import load_spec, override_spec

ROOT = Path(__file__).parents[2]
STALE_MESSAGE = "Run: python -m scripts.publish"
GENERATED_DIRECTORIES = "results/figures", "results/tables", "results/report", "results/reports"


def list_pages(root):
    result_pages = sorted(root.glob("results/**/README.md"))
    return [root / "README.md", *result_pages, *sorted(root.glob("docs/*.md"))]


def list_generated_files(root):
    files = (
        file for directory in GENERATED_DIRECTORIES for file in (root / directory).rglob("*.*")
    )
    return sorted(file.relative_to(root) for file in files)


@pytest.fixture(scope="module")
def rebuilt_root(tmp_path_factory):
    """A copy of the project from which all generated text was removed, and then published again."""
    copy = tmp_path_factory.mktemp("published")
    for name in "results", "docs":
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "README.md", copy)
    for directory in GENERATED_DIRECTORIES:
        shutil.rmtree(copy / directory)
    for page in list_pages(copy):
        block = r"(?s)(<!-- generated: .*? -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(block, r"\1\2", page.read_text("utf-8")), "utf-8")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-m", "scripts.publish"], cwd=copy, env=environment, check=True)
    return copy


def test_the_pages_match_the_records(rebuilt_root):
    assert "<!-- generated: headlines -->" in (ROOT / "README.md").read_text("utf-8")
    for committed_path, rebuilt_path in zip(
        list_pages(ROOT), list_pages(rebuilt_root), strict=True
    ):
        assert committed_path.read_text("utf-8") == rebuilt_path.read_text("utf-8"), STALE_MESSAGE


def test_the_tables_and_figures_follow_from_the_records(rebuilt_root):
    assert list_generated_files(ROOT) == list_generated_files(rebuilt_root), STALE_MESSAGE
    for name in list_generated_files(ROOT):
        committed_path, rebuilt_path = ROOT / name, rebuilt_root / name
        if name.suffix == ".png":  # shades may differ a little between machines, shapes may not
            assert np.abs(imread(committed_path) - imread(rebuilt_path)).max() < 0.25, (
                f"{name}. {STALE_MESSAGE}"
            )
        elif name.suffix != ".pdf":
            texts = (
                re.sub('base64,[^"]*', "", file.read_text("utf-8"))
                for file in (committed_path, rebuilt_path)
            )
            assert next(texts) == next(texts), f"{name}. {STALE_MESSAGE}"


@pytest.mark.parametrize("directory", sorted(ROOT.glob("results/studies/*")), ids=lambda f: f.name)
def test_a_study_has_the_seeds_of_its_spec_and_no_others(directory):
    name = "study" if directory.name.startswith("study-") else directory.name
    spec, runs = (
        load_spec(ROOT / f"results/specs/{name}.toml"),
        StudyDirectory(directory).read_runs(),
    )
    assert runs
    assert all(override_spec(run.study.spec, {"device": "auto"}) == spec for run in runs)
    for backend in {run.backend for run in runs}:
        assert [run.seed for run in runs if run.backend == backend] == list(spec.seed_range)


@pytest.mark.parametrize(("study", "pilot"), [("study", "pilot"), ("native", "native-pilot")])
def test_a_study_reuses_no_seed_of_its_pilot(study, pilot):
    first, second = (load_spec(ROOT / f"results/specs/{name}.toml") for name in (study, pilot))
    assert not set(first.seed_range) & set(second.seed_range)


def test_links_between_pages_have_existing_targets():
    links = [
        page.parent / target
        for page in list_pages(ROOT)
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    ]
    assert len(links) > 20
    assert [link for link in links if not link.exists()] == []
