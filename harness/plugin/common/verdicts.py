"""Telling a failure from a skip or an expected failure. The driver and the ranks both use it."""

import sys
import unittest

import pytest
from _pytest.skipping import evaluate_xfail_marks, xfailed_key

from harness.errors import PeerLeft, Severity

if sys.version_info < (3, 11):
    from exceptiongroup import BaseExceptionGroup


def is_early_exit(error: BaseException) -> bool:
    """A skip, an xfail or a rejected example: the body stopped, but found nothing wrong."""
    if isinstance(error, BaseExceptionGroup):  # pytest takes a group of skips for a skip
        return error.split(pytest.skip.Exception)[1] is None
    kinds: tuple[type[BaseException], ...] = (
        pytest.skip.Exception,
        pytest.xfail.Exception,
        unittest.SkipTest,
        PeerLeft,
    )
    if errors := sys.modules.get("hypothesis.errors"):
        kinds += (errors.UnsatisfiedAssumption,)
    return isinstance(error, kinds)


def severity(item: pytest.Item | None, error: BaseException) -> Severity:
    if is_early_exit(error):
        return Severity.EARLY_EXIT
    if item is None:
        return Severity.FAILURE
    # pytest reads a mark that the body has added only after the call.
    xfails = [item.stash.get(xfailed_key, None) or evaluate_xfail_marks(item)]
    xfails += getattr(getattr(item, "function", None), "hypothesis_explicit_examples", ())
    for expected in filter(None, (getattr(xfail, "raises", None) for xfail in xfails)):
        if (
            isinstance(error, expected)
            if isinstance(expected, type | tuple)
            else expected.matches(error)
        ):
            return Severity.EXPECTED
    return Severity.FAILURE
