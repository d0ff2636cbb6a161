"""Logging: INFO once per job, and warnings from every rank."""

import logging

from rankwise import world


def configure_logging(level: int | str = "INFO") -> None:
    logging.basicConfig(level=level if world.is_main() else "WARNING", format=f"[rank {world.rank()}] %(message)s")
