"""The manual's programs run, and its links lead somewhere."""

import re

import pytest

from tests.manual import BLOCK, MANUAL, PAGES, ROOT, as_param, blocks_in, name_of, run_page

RUNNABLE = {name_of(page): blocks for page in PAGES if (blocks := blocks_in(page.read_text()))}


@pytest.mark.parametrize(("name", "blocks"), [as_param(*page) for page in RUNNABLE.items()])
def test_a_pages_programs_and_commands_run(name, blocks, request):
    run_page(name, blocks, request)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_program_escapes_the_tests_under_another_label(page):
    assert not {"py", "python3", "pycon", "bash"} & dict(BLOCK.findall(page.read_text())).keys()


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/how-to/*.md")), ids=name_of)
def test_a_how_to_shows_a_program_before_its_rules(page):
    assert BLOCK.search(re.split(r"^## |^\| |^- ", page.read_text(), flags=re.M)[0])


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    links = index.read_text()
    pages = [page.relative_to(index.parent) for page in MANUAL if page != index]
    assert not [page for page in pages if f"]({page})" not in links]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} is missing"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path} has no heading {anchor}"
