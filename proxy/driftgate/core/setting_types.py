"""The types of the settings' values, each with how it is read from text. `settings.py` has the settings."""

from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr
from pydantic_settings import NoDecode
from yarl import URL

from driftgate.core.evidence.binding import SELF


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    host, _, port = str(value).rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"should be HOST:PORT, such as 127.0.0.1:8400, not {value!r}")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def _server_root(value: str) -> str:
    url = URL(value.strip())
    if url.user or url.password:
        raise ValueError("should hold no credentials. Use --candidate-key or --reference-key")
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise ValueError("should be a server's URL, such as http://127.0.0.1:8000")
    return str(url).rstrip("/").removesuffix("/v1")


def _server_or_self(value: str) -> str:
    try:
        return SELF if value.strip() == SELF else _server_root(value)
    except ValueError as error:
        raise ValueError(f"{error}, or self" if "://" not in value else error) from None


def _webhook(value: SecretStr) -> SecretStr:
    url = URL(value.get_secret_value().strip())
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("should be an http or https URL")
    return SecretStr(str(url))


class Shard(NamedTuple):
    number: int
    of: int

    def holds(self, item: str) -> bool:
        """Whether this shard replays the request with fingerprint `item`. Equal requests share a shard."""
        return int(item, 16) % self.of == self.number


def _shard(value: object) -> Shard:
    number, _, of = str(value).partition("/")
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of) <= 10_000):
        raise ValueError(f"should be I/N, with I from 0 to N-1 and N up to 10,000, not {value!r}")
    return Shard(int(number), int(of))


def _name_map(value: object) -> object:
    pairs = value.split(",") if isinstance(value, str) else value
    if not isinstance(pairs, list | tuple):
        return value
    if not all("=" in str(pair) for pair in pairs):
        raise ValueError(f"should be CANDIDATE_NAME=REFERENCE_NAME, not {value!r}")
    return dict(str(pair).strip().split("=", 1) for pair in pairs)


def _key(value: SecretStr) -> SecretStr:
    key = value.get_secret_value().strip()
    if not key.isprintable():
        raise ValueError("should be one line of printable characters")
    return SecretStr(key)


def _name(value: str) -> str:
    if not (0 < len(value) <= 128 and value.isprintable()):
        raise ValueError("should be 1 to 128 printable characters")
    return value


Name = Annotated[str, AfterValidator(_name)]
ServerUrl = Annotated[str, AfterValidator(_server_root)]
ReferenceUrl = Annotated[str, AfterValidator(_server_or_self)]
Listener = Annotated[Address, NoDecode, BeforeValidator(parse_address)]
NameMap = Annotated[dict[str, str], NoDecode, BeforeValidator(_name_map)]
ShardOfMany = Annotated[Shard, BeforeValidator(_shard)]
Key = Annotated[SecretStr, AfterValidator(_key)]
Webhook = Annotated[SecretStr, AfterValidator(_webhook)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=0, le=1)]
