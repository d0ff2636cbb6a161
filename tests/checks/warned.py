import contextlib
import re
import warnings

import rankwise as rw


@contextlib.contextmanager
def warns_once(*patterns):
    """The block gives one RankwiseWarning for each pattern, at a line of the test, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rw.RankwiseWarning)
        yield
    texts = [str(each.message) for each in caught]
    assert len(texts) == len(patterns), texts
    for pattern, each in zip(patterns, caught, strict=True):
        assert re.search(pattern, str(each.message), re.DOTALL), each.message
        assert (each.category, "test_" in each.filename) == (rw.RankwiseWarning, True)
