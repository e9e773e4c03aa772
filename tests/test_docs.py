"""What the docs link to exists, and their commands and configs are understood."""

import re
import shlex
import textwrap

import pytest

from heron_tune.cli import explain
from heron_tune.cli.arguments import parse_arguments
from heron_tune.config import load_workload
from heron_tune.schedules.families import plan_for
from tests.helpers import ROOT, gemm

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


def blocks_of(language):
    found = (block for page in PAGES for block in FENCED.findall(page.read_text("utf-8")))
    return [text for kind, text in found if kind == language]


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_every_command_parses():
    lines = [line for block in blocks_of("sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(x, comments=True)[1:] for x in lines if x.startswith("heron-tune ")]
    assert len(commands) > 30
    for words in commands:
        parse_arguments(words)


def test_the_architectures_equations_and_loop_nest_are_what_the_commands_print(capsys):
    blocks = [text for _, text in FENCED.findall((ROOT / "docs/architecture.md").read_text("utf-8"))]
    equations, command, nest = (
        next(x for x in blocks if x.startswith(start)) for start in ("A.shared", "heron-tune explain", "for ")
    )
    space = plan_for(gemm(1024, 1024, 1024, gpu="rtx3080"), "mma").space
    assert set(equations.splitlines()) <= set(str(space).splitlines())
    assert explain.run(parse_arguments(shlex.split(command.replace("\\\n", ""))[1:])) == 0
    assert textwrap.indent(nest, "    ") in capsys.readouterr().out


def test_every_config_loads(tmp_path):
    configs = blocks_of("yaml")
    assert len(configs) > 5
    for text in configs:
        (path := tmp_path / "config.yaml").write_text(text)
        assert load_workload(path, {}).cases
