import subprocess
import sys
from pathlib import Path

from tests.fuzz.targets import TARGETS


def test_each_parser_reads_or_refuses_mutated_input_within_its_caps():
    command = [sys.executable, "-m", "tests.fuzz.targets", "all", "1", "300"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == list(TARGETS), result.stderr[-3000:]
