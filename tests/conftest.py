from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("timeloom", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("timeloom")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public logs, which lies beside the checkout and is not part of it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public logs are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def spark():
    """One local session for the whole suite."""
    from timeloom.pipeline.spark.session import spark_session

    with spark_session() as session:
        yield session


def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)
