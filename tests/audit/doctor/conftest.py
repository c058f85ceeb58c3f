from dataclasses import dataclass

import pytest

from driftgate.audit.doctor import check_up
from driftgate.settings import DoctorSettings
from tests.doubles import flare, plain, sglang, sparkinfer
from tests.support.servers import Backend

DOUBLES = {"sglang": sglang, "sparkinfer": sparkinfer, "flare": flare, "openai": plain}


@dataclass
class Report:
    whole: dict

    def __getitem__(self, key):
        (result,) = [each for each in self.whole["results"] if (each["trial"], each["server"]) == key]
        return result

    def having(self, *statuses):
        return {
            (each["trial"], each["server"]) for each in self.whole["results"] if each["status"] in statuses
        }

    @property
    def advice(self):
        return self.whole["advice"]


@pytest.fixture
def examine():
    async def run(candidate, reference, **options):
        return Report(
            await check_up(DoctorSettings(candidate=candidate.url, reference=reference.url, **options))
        )

    return run


@pytest.fixture
def start_engine(start_lab, listen):
    """A lab, or a double in front of one. Keywords are the double's."""

    async def start(dialect, faults=None, **options):
        lab = await start_lab(**faults or {})
        return (
            lab
            if dialect == "vllm"
            else Backend(await listen(DOUBLES[dialect].create_app(lab.url, **options)))
        )

    return start
