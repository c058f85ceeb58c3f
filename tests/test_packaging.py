"""The packages are listed one by one, since the policies lie outside the source tree."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_shipped_and_every_shipped_package_exists():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    source = ROOT / "proxy"
    present = {".".join(path.parent.relative_to(source).parts) for path in source.rglob("__init__.py")}
    assert set(listed) == present | {"driftgate.core.policies"}
