"""Runs the `slabwise` command as a user would."""

import subprocess
import sys


def slabwise(*arguments, status=0, **settings):
    command = [sys.executable, "-m", "slabwise", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr if status else result.stdout
