import tomllib

FOLDERS = "bench", "checkpoints", "kernels", "model", "server", "sharding"


def test_a_wheel_has_every_package(pytestconfig):
    root = pytestconfig.rootpath
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {path.parent.relative_to(root).parts for folder in FOLDERS for path in (root / folder).rglob("*.py")}
    assert set(listed) == {"ascua", *(".".join(["ascua", *parts]) for parts in found)}
