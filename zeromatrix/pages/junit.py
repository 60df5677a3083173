"""junit.xml: a test case for each row, for CI systems that show them."""

import io

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from zeromatrix.pages.summary import cell_text, not_checked_lines, shown_results, warnings
from zeromatrix.store.merge import Merged

OUTCOMES = {"failed": Failure, "error": Error, "xfailed": Skipped}


def render(merged: Merged) -> str:
    cases = []
    for result in shown_results(merged):
        row = result.row
        case = TestCase(row.workload, classname=row.key.session, time=row.seconds)
        if row.status in OUTCOMES:
            case.result = [OUTCOMES[row.status](row.error, row.phase or None)]
        case.system_out = "\n".join([cell_text(result), *warnings(row), *not_checked_lines([result])])
        cases.append(case)
    suite = TestSuite("zeromatrix")
    suite.add_testcases(cases)
    document = JUnitXml("zeromatrix")
    document.add_testsuite(suite)
    text = io.BytesIO()
    document.write(text)
    return text.getvalue().decode()
