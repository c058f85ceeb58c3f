"""Nearly all of an agent's requests are audited, on each API, and no honest one is blamed."""

import pytest

from tests.real.agent_mix import audit_mix


@pytest.mark.parametrize(
    "engine",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "llamacpp")],
)
def test_an_agents_mix_is_audited(tmp_path, request, engine):
    servers = [request.getfixturevalue(f"{engine}_agent{role}") for role in ("", "_reference")]
    records = audit_mix(tmp_path, *servers)
    assert [each.message for record in records for each in record.findings if not each.shared] == []
    assert sum(record.outcome in ("clean", "violation") for record in records) >= 0.95 * len(records)
