"""The pytest plugin behind `@pytest.mark.ranks`."""

RANK_TASK = "RANKWISE_TEST_TASK"  # Set for a pytest run that is one rank of one test.
