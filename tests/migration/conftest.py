import shutil

import pytest
from support.migrating import know, sample

from rankwise.migration import known_copies


@pytest.fixture(autouse=True)
def table(tmp_path_factory, monkeypatch):
    """The real table, with rows for the samples. They were written for these tests, so no public repo has them."""
    copy = tmp_path_factory.mktemp("table") / "known_copies.csv"
    shutil.copy(known_copies.TABLE, copy)
    monkeypatch.setattr(known_copies, "TABLE", copy)
    know(sample("base"), "base")
    know(sample("edm"), "edm")
    know(sample("detr"), "detr")
    know(sample("comm"), "comm", reduce_loss_dict="every_rank sorts,")
    return copy
