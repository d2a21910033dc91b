"""Reports as JUnit XML: a suite for each device, and a test for each trial."""

from collections.abc import Sequence
from xml.etree import ElementTree

from opwright.check.markup import add
from opwright.check.report import Report


def junit(reports: Sequence[Report]) -> str:
    root = ElementTree.Element("testsuites")
    for report in reports:
        tests = len(report.outcomes)
        failures = report.count("failed")
        skipped = tests - failures - report.count("passed")
        suite = add(root, "testsuite", name=report.subject, tests=tests, failures=failures, errors=0, skipped=skipped)
        properties = add(suite, "properties")
        for name in ("description", "driver", "seed", "extent"):
            add(properties, "property", name=name, value=getattr(report, name))
        for outcome in report.outcomes:
            test = add(
                suite, "testcase", classname=f"{report.subject}.{outcome.trial.operator}", name=outcome.trial.name
            )
            if outcome.status == "failed":
                add(test, "failure", "\n".join(report.details(outcome)), message=outcome.message)
            elif outcome.status != "passed":
                add(test, "skipped", message=f"{outcome.status}: {outcome.message}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
