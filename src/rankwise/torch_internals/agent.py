"""torchrun's agent, in the process of `rankwise run`."""

import signal
from collections.abc import Callable

from rankwise.torch_internals import optional


@optional("ending a failed attempt at once", lambda on_end: None)
def leave_the_end_to_us(on_end: Callable[[], None]) -> None:
    """`on_end` is called when a rank has failed, or all have finished. The agent then only waits for its ranks.

    By itself it would send the others SIGTERM, on which scripts save and requeue. And if they had all finished, it
    would wait five minutes for a node that has failed.
    """
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
    from torch.distributed.elastic.multiprocessing import api

    def harmless_signal() -> signal.Signals:
        on_end()
        return signal.SIGCONT

    for owner, name, ours in (
        (api, "_get_default_signal", harmless_signal),
        (SimpleElasticAgent, "_exit_barrier", lambda self: None),
    ):
        getattr(owner, name)
        setattr(owner, name, ours)
