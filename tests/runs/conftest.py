import pytest


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def location(request, tmp_path):
    """An empty ledger of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "a ledger?.db")
    return request.getfixturevalue("database").new_database()
