"""Which rank slows the job down: hooks -> timer -> outbox -> tracker -> balance (pure).

lines.py finds where its time goes.
"""
