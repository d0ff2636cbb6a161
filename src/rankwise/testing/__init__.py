"""The pytest plugin behind `@pytest.mark.ranks`."""
