import pytest
from manual import PAGES, check_page, needs_nemo


@pytest.mark.parametrize("page", [page for page in PAGES if not needs_nemo(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_does_what_it_shows(page, tmp_path):
    check_page(page, tmp_path)
