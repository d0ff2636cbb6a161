"""Who am I: from a launcher's environment variables to a `Placement`. Standard library only."""

from rankwise.launchers.detection import detect
from rankwise.launchers.hostlist import expand_hostlist
from rankwise.launchers.placement import Placement

__all__ = ["Placement", "detect", "expand_hostlist"]
