def test_a_muted_rank_still_shows_its_tracebacks(jobs):
    source = """
        import traceback
        from rankwise.compat import setup_for_distributed

        setup_for_distributed(False)
        try:
            raise ValueError("caught")
        except ValueError:
            traceback.print_exc()
        raise KeyError("uncaught")
    """
    stderr = jobs.start(source).wait().stderr
    assert "ValueError: caught" in stderr
    assert "KeyError: 'uncaught'" in stderr
