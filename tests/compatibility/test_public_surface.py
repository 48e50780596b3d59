"""Every public name of the last release still exists. A deliberate break needs an upgrade step in CHANGELOG.md."""

import pytest

from tests.compatibility.data_directory import V1_DIRECTORY
from tests.compatibility.public_surface import list_public_surface

# Constraints on input that were lifted, so every event that was valid still is.
LIFTED_CONSTRAINTS = {
    "schema ad_click.json /properties/ad/minLength = 1",
    'schema ad_click.json /required[] = "ad"',
    "schema purchase.json /properties/product/minLength = 1",
    'schema purchase.json /required[] = "product"',
}


@pytest.mark.integration
def test_released_public_surface_is_intact(tmp_path):
    released = (V1_DIRECTORY / "public-surface.txt").read_text().splitlines()
    assert set(released) - set(list_public_surface(tmp_path)) == LIFTED_CONSTRAINTS
