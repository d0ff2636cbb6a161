"""The warning of a check that runs by itself."""

import re
import sys
import warnings

from rankwise.errors import RankwiseWarning
from rankwise.monitor import stacks


def warn(text: str, *, is_shown: bool) -> None:
    """Every rank warns, at the user's line, so that a filter that raises does so on all. One rank shows the text.

    Call it between collectives, and never inside one.
    """
    if not is_shown:  # As the last filter, it gives way to any of the user's.
        warnings.filterwarnings("ignore", re.escape(text), RankwiseWarning, append=True)
    frames = stacks.frames_in(stacks.chain_of(sys._getframe()))
    warnings.warn(text, RankwiseWarning, stacklevel=len(frames) - (stacks.index_of_site(frames) or 0))
