"""Running test code in a new Python process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parents[1]


def run(*command, status=0, **environment):
    """Run `python *command`, which can import the tests' helpers, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, command)],
        env={**os.environ, "PYTHONPATH": path, "COLUMNS": "200", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == status, result.stdout[-6000:]
    return result.stdout


def run_python(code, *arguments, **environment):
    return run("-c", textwrap.dedent(code), *arguments, **environment)
