import pytest

from simref.journal.writer import Journal
from simref.review.service import ReviewService, ReviewSettings


@pytest.fixture
def state(tmp_path):
    """The state directory of a daemon that has inspected nothing."""
    Journal(tmp_path / "state").close()
    return tmp_path / "state"


@pytest.fixture
def open_service(tmp_path):
    """Return a function that opens the test's database on some sources, as a restart would."""
    services = []

    def reopen_service(*sources, **settings):
        if services:
            services.pop().close()
        services.append(ReviewService(ReviewSettings(sources=sources, database_directory=tmp_path / "db", **settings)))
        return services[0]

    yield reopen_service
    for service in services:
        service.close()


@pytest.fixture
def service(open_service, state):
    return open_service(state)
