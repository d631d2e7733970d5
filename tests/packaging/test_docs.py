"""The manual's links lead somewhere, and the source files that it names exist."""

import re

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("bench", "config", "docs", "intercept", "launch", "python", "scripts", "shim", "tests")
SOURCES = [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
ADAPTER_FOLDERS = tuple(path.name for path in (ROOT / "intercept/python/_hvdshim").iterdir() if path.is_dir())
NOT_OURS = {"train.py", "mpif.h", "ini.c"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_source_path(word):
    top, slash, _ = word.partition("/")
    if slash and top in FOLDERS + ADAPTER_FOLDERS:
        return True
    return word.endswith((".c", ".h", ".py", ".def")) and word not in NOT_OURS


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


@each_page
def test_source_paths_exist(page):
    """A page may leave out the leading folders of a path."""
    words = re.findall(r"`([\w./-]+)`", prose(page))
    paths = [f"/{word.rstrip('/')}" for word in words if is_source_path(word)]
    tree = SOURCES + [f"/{folder}" for folder in FOLDERS]
    assert not [path for path in paths if not any(source.endswith(path) for source in tree)]


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
