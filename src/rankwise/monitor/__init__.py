"""Who is late or gone: probe -> heartbeat -> coordinator -> diagnosis -> policy -> report.

Beside the coordinator, the reporter keeps the job's status, and names a rank that is slow.
"""
