"""The count of a sync folder's writes, with a real trainer."""

import re
import subprocess
import sys

import pytest

from benchmarks.stages import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


def test_fifty_versions_at_a_small_learning_rate_cost_under_one_and_a_half_models():
    command = [sys.executable, ROOT / "benchmarks" / "folder_writes.py", "--random"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600, check=True).stdout
    assert 1 < float(re.search(r"which is ([\d.]+) models", output)[1]) < 1.5
