"""What `spawn` starts: python -m rankwise.spawning FOLDER."""

import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

import rankwise
from rankwise.spawning import rank

rank.end_with_supervisor(rank.take_lifeline_from_stdin())
folder = Path(sys.argv[1])
sys.path, sys.argv, device, task = pickle.loads((folder / "task").read_bytes())


def work(result_file: Path) -> None:
    import torch

    rankwise.configure_threads()
    fn, args = pickle.loads(task)
    torch.save(fn(*args), result_file, pickle_module=cloudpickle)


sys.exit(rank.live(folder, device, work, lambda error: "".join(traceback.format_exception(error)).rstrip()))
