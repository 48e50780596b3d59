from functools import partial

import pytest

from tests.support.stage_driver import StageDriver


@pytest.fixture
def create_driver(tmp_path):
    """A function from settings to a `StageDriver`. The default funnel is cart, paid, within 30 minutes."""
    return partial(StageDriver, tmp_path)


@pytest.fixture
def driver(create_driver):
    return create_driver()
