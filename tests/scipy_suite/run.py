"""Runs SciPy's installed tests of `scipy.ndimage` on our functions. Arguments go to pytest.

A test may fail only if `accounted.py` lists it under a departure that the manual states.
"""

import collections
import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import scipy
import swapping
from accounted import ACCOUNTED

DEPARTURES = Path(__file__).resolve().parents[2] / "docs/reference/departures.md"


class Accounting:
    """The plugin that tells accounted failures from others, and counts both."""

    def __init__(self):
        self.passed, self.bridged, self.accounted = 0, collections.Counter(), collections.Counter()
        self.without_ours = 0
        self.has_failed = {}
        """For each row of the table that has had a test: whether any failed as it says."""

    def pytest_runtest_setup(self):
        swapping.used.clear()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if call.when != "call" or report.skipped:
            return report
        rows = [row for row in ACCOUNTED if re.fullmatch(row.tests, item.name.partition("[")[0])]
        for row in rows:
            self.has_failed.setdefault(row, False)
        if report.passed and swapping.used:
            self.passed += 1
            self.bridged.update(swapping.used & {*swapping.BRIDGED})
        elif report.passed:
            self.without_ours += 1
        elif row := next((r for r in rows if re.search(r.error, call.excinfo.exconly())), None):
            self.has_failed[row] = True
            self.accounted[row.departure] += 1
            report.outcome, report.wasxfail = "skipped", row.departure
        return report

    def pytest_terminal_summary(self, terminalreporter):
        write = terminalreporter.write_line
        terminalreporter.section(f"{len(swapping.NAMES)} functions of SciPy {scipy.__version__}")
        write(f"{self.without_ours:6,} called none of our functions")
        write(f"{self.passed:6,} passed on ours, of which these needed a bridge:")
        for departure, count in self.bridged.most_common():
            write(f"{count:12,} {departure}")
        write(f"{self.accounted.total():6,} differ as the manual says:")
        for departure, count in self.accounted.most_common():
            write(f"{count:12,} {departure}")


def main(arguments):
    page = " ".join(DEPARTURES.read_text("utf-8").split())
    stated = [*swapping.BRIDGED, *(row.departure for row in ACCOUNTED)]
    if unstated := [departure for departure in stated if departure not in page]:
        print(f"{DEPARTURES.name} does not say: {unstated}")
        return 1
    swapping.swap()
    plugin, package = Accounting(), Path(scipy.__file__).parent
    settings = [
        "-q",
        "--tb=native",
        "-c",
        os.devnull,
        "--rootdir",
        package,
        "--confcutdir",
        package,
    ]
    settings += [f"-pno:{name}" for name in ("cacheprovider", "napari", "npe2")]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        status = pytest.main(
            [*map(str, settings), str(package / "ndimage/tests"), *arguments], [plugin]
        )
    stale = [row.tests for row, has_failed in plugin.has_failed.items() if not has_failed]
    if stale and not arguments:
        print(f"These no longer differ, so remove them from accounted.py: {stale}")
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
