"""What each drop-in does, in plain torch. `migrate` parses these files and compares a repo's functions with them.

Only the tests import them, to hold the real drop-ins to them on real ranks.
"""
