import pytest
from support.ranks import Team


@pytest.fixture(scope="session")
def teams(tmp_path_factory):
    """By their number of ranks. Each starts when it is first called."""
    teams = {count: Team(count, tmp_path_factory.mktemp("ranks")) for count in (2, 3, 4)}
    yield teams
    for team in teams.values():
        team.stop()
