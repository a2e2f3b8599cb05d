"""Runs the `slabwise` command as a user would, and the commands that check its results."""

import subprocess
import sys
import warnings


def slabwise(*arguments, status=0, **settings):
    command = [sys.executable, "-m", "slabwise", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr if status else result.stdout


def vcztools_query(path, fields, *arguments):
    """In this process, since importing vcztools takes seconds."""
    from click.testing import CliRunner
    from vcztools.cli import vcztools_main

    command = ["query", "-f", fields, *arguments, str(path)]
    with warnings.catch_warnings(action="ignore"):
        result = CliRunner().invoke(vcztools_main, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()
