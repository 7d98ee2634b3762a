import pytest

from tests.coldstart.report.browser import Browser, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield Browser(driver)
