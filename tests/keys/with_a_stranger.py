"""Before rank 1 joins, a process with all of its variables, but another home, tries to take its place."""

import os
import subprocess
import sys
import tempfile

import rankwise as rw

is_stranger = bool(sys.argv[1:])
if rw.rank() == 1 and not is_stranger:
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"HOME": home, "RANKWISE_RUN_KEY": ""}
        env["RANKWISE_MEETING_DIR"] = os.path.expanduser("~/.cache/rankwise")  # Or it would not even find the job.
        stranger = subprocess.run([sys.executable, __file__, "stranger"], env=env, capture_output=True, text=True)
    print("stranger refused" if "rank 0 has another, so it cannot join" in stranger.stderr else stranger.stderr)
rw.init()
print(rw.all_gather_object("stranger" if is_stranger else "own"))
