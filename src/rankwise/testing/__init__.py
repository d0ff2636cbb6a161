"""The pytest plugin behind `@pytest.mark.ranks`."""

ORDERS = "RANKWISE_TEST_ORDERS"  # Set for a pytest run that is one rank of one test.
