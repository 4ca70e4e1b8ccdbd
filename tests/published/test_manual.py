"""The manual's commands work.

The walk-throughs run with tiny networks and no framework. To run them exactly as they are written,
set PZBENCH_MANUAL_BIN to the `bin` directory of an environment with pzbench and the frameworks.
"""

import json
import os
import re
import subprocess
import sysconfig
from collections import namedtuple
from pathlib import Path

import pytest
from typer.main import get_command

from pzbench.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("results/**/README.md"), *sorted(ROOT.glob("docs/*.md"))]
MANUAL_BIN_DIRECTORY = os.environ.get("PZBENCH_MANUAL_BIN")
CODE_BLOCK_PATTERN = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
FRAMEWORKS = "torch", "tf", "jax"

SMALL_STUDY = {
    "seeds": 5,
    "catalog.rows": 8000,
    **{f"{network}.depth": 2 for network in ("regressor", "classifier")},
    **{f"{network}.width": 16 for network in ("regressor", "classifier")},
    **{f"{network}.batch": 64 for network in ("regressor", "classifier")},
    **{f"{network}.learning_rate": 0.01 for network in ("regressor", "classifier")},
}
SMALL_MODEL = {
    "density.networks": 1,
    "density.depth": 2,
    "density.width": 64,
    "density.bins": 48,
    "density.epochs": 12,
    "density.learning_rate": 0.02,
}
SMALL_FIT = f"""
import functools, pzbench
pzbench.fit = functools.partial(pzbench.fit, backend="numpy", settings={SMALL_MODEL})
"""
# One process for all of a page's steps, so that its Python blocks share their names.
STEP_RUNNER_SCRIPT = """
import json, subprocess, sys
names, results = {"__name__": "__main__"}, []
for language, code in json.load(sys.stdin):
    if language == "python":
        exec(code, names)
        continue
    done = subprocess.run(["bash", "-o", "pipefail", "-c", code], capture_output=True, text=True)
    results.append([done.returncode, done.stdout + done.stderr])
    with open(sys.argv[1], "w") as file:
        json.dump(results, file)
"""

Step = namedtuple("Step", "language code expected_output")


def iter_code_blocks(page):
    """(language, text), with continued shell lines joined."""
    for language, text in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        yield language, text if language == "python" else text.replace("\\\n", " ")


def iter_steps(page):
    """Python blocks, and each `$` line of a console block with the output shown under it."""
    for language, text in iter_code_blocks(page):
        if language == "python":
            yield Step(language, text, "")
        elif language == "console":
            for console_entry in re.split(r"(?m)^\$ ", text)[1:]:
                yield Step(language, *console_entry.split("\n", 1))


def apply_small_settings(step):
    """The small settings go first, so that the page's options override them."""
    if step.language == "python":
        return SMALL_FIT * ("pzbench.fit(" in step.code) + step.code
    study, model = (
        " ".join(f"--set {key}={value}" for key, value in settings.items())
        for settings in (SMALL_STUDY, SMALL_MODEL)
    )
    code = re.sub(
        r"--backend[ =]\S+",
        lambda option: re.sub(rf"\b({'|'.join(FRAMEWORKS)})\b", r"like_\1", option[0]),
        step.code,
    )
    code = code.replace("pzbench run ", f"pzbench run --no-parity {study} ")
    return code.replace("pzbench fit ", f"pzbench fit --backend numpy {model} ")


def install_stub_backends(site):
    """The NumPy reference under three more names, so that there are frameworks to compare."""
    (package := site / "stubs-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: stubs\nVersion: 1\n")
    lines = (f"like_{name} = pzbench.backends.reference:ReferenceBackend\n" for name in FRAMEWORKS)
    (package / "entry_points.txt").write_text("".join(["[pzbench.backends]\n", *lines]))


def extract_error_prefix(output):
    """The first words of an error message, without numbers, which depend on the networks."""
    match = re.search(r"(?m)^Error:(\s+\S+){3}", output)
    return match and re.sub(r"[\d.,]+", "", match[0]).split()


@pytest.mark.parametrize("name", ["researcher", "astronomer"])
def test_a_walk_through_runs(name, tmp_path, monkeypatch):
    page = list(iter_steps(ROOT / f"docs/{name}.md"))
    bin_directory = Path(MANUAL_BIN_DIRECTORY or sysconfig.get_path("scripts")).absolute()
    monkeypatch.setenv("PATH", str(bin_directory), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.delenv("PZBENCH_DATA", raising=False)
    if MANUAL_BIN_DIRECTORY:
        monkeypatch.delenv("PYTHONPATH", raising=False)
    else:
        install_stub_backends(tmp_path / "site")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    (working_directory := tmp_path / "reader").mkdir()
    (log := tmp_path / "results.json").write_text("[]")
    script = json.dumps(
        [(s.language, s.code if MANUAL_BIN_DIRECTORY else apply_small_settings(s)) for s in page]
    )
    runner = subprocess.run(
        [bin_directory / "python", "-c", STEP_RUNNER_SCRIPT, log],
        input=script,
        text=True,
        cwd=working_directory,
    )

    commands = [step for step in page if step.language == "console"]
    results = json.loads(log.read_text())
    # A Python block often fails because a command before it did, so commands are checked first.
    for step, (code, output) in zip(commands, results, strict=False):
        expected_error = extract_error_prefix(step.expected_output)
        expected_code = 2 if expected_error else int("Verdict: different" in step.expected_output)
        assert code == expected_code, (step.code, output)
        assert extract_error_prefix(output) == expected_error, (step.code, output)
    assert runner.returncode == 0, "A Python block failed."
    assert len(results) == len(commands) > 3


def iter_commands(page):
    """The arguments of each `pzbench` command in `page`. tox passes its own to `run`."""
    lines = re.findall(r"`([^`]+)`", CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8")))
    lines += [step.code for step in iter_steps(page) if step.language == "console"]
    lines += [
        line
        for language, text in iter_code_blocks(page)
        if language == "sh"
        for line in text.splitlines()
    ]
    for line in lines:
        for command in re.split(r"&&| \| ", " ".join(line.partition(" #")[0].split())):
            command = re.sub(r"^\S*tox -e (?!bench|test)\S+ -- ", "pzbench run ", command.strip())
            if match := re.match(r"(?:\S*/|python -m )?pzbench (.+)", command):
                yield match[1].split()


def find_unknown_arguments(arguments):
    command = get_command(app)
    if not arguments[0].startswith("-") and (command := command.commands.get(arguments[0])) is None:
        return arguments[:1]
    known_options = {
        "--help",
        *(name for p in command.params for name in [*p.opts, *p.secondary_opts]),
    }
    options = (re.match(r"\[?(--[\w-]+)", argument) for argument in arguments)
    return [match[1] for match in options if match and match[1] not in known_options]


def test_every_command_in_the_manual_has_real_options():
    assert find_unknown_arguments(["flags", "--out"]) == ["flags"]
    assert find_unknown_arguments(["run", "--no-parity", "--seed=1"]) == ["--seed"]
    commands = [(page.name, arguments) for page in PAGES for arguments in iter_commands(page)]
    assert len(commands) > 50
    assert [
        (name, *arguments) for name, arguments in commands if find_unknown_arguments(arguments)
    ] == []


def compute_anchors(page):
    """The anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)", CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_to_a_heading():
    links = [
        (page.name, page.parent / (target or page.name), anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 20
    assert [link for link in links if link[2] not in compute_anchors(link[1])] == []
