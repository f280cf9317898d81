import subprocess
import sys
from pathlib import Path


def test_mypy_infers_result_types_and_rejects_invalid_arguments():
    api_path = Path(__file__).parent / "typing" / "api.py"
    command = [sys.executable, "-m", "mypy", "--strict", str(api_path)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.startswith("Success"), process.stdout + process.stderr
