import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import anyio

from sennit.adapters.testing import FakeProvider

ROOT = Path(__file__).parent.parent
LAYERS = ("runtime", "actors", "adapters", "benchmarks", "cli")


def build_wheel(output_directory):
    """Return the wheel and its expected files. Build from a copy to keep the checkout clean."""
    source_directory = output_directory / "source"
    for layer in LAYERS:
        shutil.copytree(
            ROOT / layer, source_directory / layer, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_directory)
    expected_files = {
        f"sennit/{path.relative_to(source_directory).as_posix()}"
        for layer in LAYERS
        for path in (source_directory / layer).rglob("*")
        if path.is_file() and path.name != "peers.txt"
    }
    build_script = (
        f"from setuptools import build_meta; build_meta.build_wheel({str(output_directory)!r})"
    )
    subprocess.run(
        [sys.executable, "-c", build_script], cwd=source_directory, check=True, capture_output=True
    )
    return next(output_directory.glob("*.whl")), expected_files


async def test_wheel_contains_every_file_in_one_namespace_and_runs_the_cli(tmp_path):
    wheel, expected_files = build_wheel(tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected_files
        archive.extractall(tmp_path / "site")

    async with FakeProvider("Paris") as provider:
        (tmp_path / "sennit.toml").write_text(
            f'[models.ours]\nprovider = "openai-chat"\nmodel = "m"\nbase_url = "{provider.url}"\n'
        )
        program = "import sennit.cli as cli; print(cli.__file__); cli.main()"
        process = await anyio.run_process(
            [sys.executable, "-c", program, "ask", "Capital?"],
            stdin=subprocess.DEVNULL,
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        )
    assert process.stdout.decode().split() == [
        str(tmp_path / "site/sennit/cli/__init__.py"),
        "Paris",
    ]
