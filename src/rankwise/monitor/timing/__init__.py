"""Which rank slows the job down: hooks -> timer -> tracker -> balance (pure), and lines for where its time goes."""
