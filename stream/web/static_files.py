"""The locations of the dashboard's static files."""

from importlib.metadata import distribution
from pathlib import Path

STATIC_DIRECTORY = Path(__file__).with_name("static")


def get_plotly_path() -> Path:
    """Return the path of plotly.js in the installed `plotly` package, without importing that package."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
