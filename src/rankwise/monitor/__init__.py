"""Who is late or gone: probe -> heartbeat -> coordinator -> diagnosis -> policy -> report."""
