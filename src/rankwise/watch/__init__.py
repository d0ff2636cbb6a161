"""Who is late or gone: heartbeats, the verdict on them, and the report."""
