"""Random programs for several ranks, as data. interpreter.py runs them.

All ranks go through one list of steps, and skip those that they take no part in. So no program deadlocks.
"""

import itertools
import random

COLLECTIVES = ("sum", "broadcast", "gather", "barrier")
ENDINGS = ("return", "exit", "os._exit", "os._exit with a child")
FAULTS = ("sleep", "stop", "hold the GIL", "raise", "kill", "kill with a child", "leave")
# Long enough for the monitor to take a rank for dead, and to act on that.
LONG_PAUSE = 5.5


def healthy(seed, *, longest_pause=LONG_PAUSE):
    draw = random.Random(seed)
    size = draw.randint(2, 5)
    subsets = (ranks for count in range(2, size) for ranks in itertools.combinations(range(size), count))
    subsets = [list(ranks) for ranks in subsets]
    groups = [list(range(size)), *draw.sample(subsets, min(3, len(subsets)))]
    living, steps = set(range(size)), []
    for _ in range(draw.randint(6, 14)):
        steps += _steps(draw, groups, living, longest_pause)
    return {"size": size, "backend": draw.choice(["gloo", "gloo", "cpu:gloo"]), "groups": groups, "steps": steps}


def with_a_culprit(seed):
    """A healthy program, in which one rank fails just before a call that needs it. Gives it, the rank and the fault."""
    draw = random.Random(f"culprit {seed}")
    while True:
        program = healthy(draw.random(), longest_pause=0.1)
        steps = program["steps"]
        places = [index for index, step in enumerate(steps) if step["do"] in ("sum", "barrier", "ddp")]
        if places:
            place, fault = draw.choice(places), FAULTS[seed % len(FAULTS)]
            culprit = draw.choice(steps[place]["ranks"])
            steps.insert(place, {"do": "fault", "ranks": [culprit], "how": fault})
            return program, culprit, fault


def _steps(draw, groups, living, longest_pause):
    whole = [index for index, ranks in enumerate(groups) if living.issuperset(ranks)]
    kinds = {"pause": 2, "fork": 1, "handled error": 1, "reset": 1}
    kinds |= {"send": 2, "finish": 0.5} if len(living) > 1 else {}
    kinds |= {"collective": 7, "ddp": 1, "last call": 1.5} if whole else {}
    kinds |= {"threads": 1.5} if len(whole) > 1 else {}
    (kind,) = draw.choices(list(kinds), list(kinds.values()))
    one = [draw.choice(sorted(living))]

    def collective(index, name=None):
        style = draw.choice(["raw", "checked", "checked", "asynchronous", "in a thread"])
        ranks, length = groups[index], draw.choice([1, 1, 50_000])
        step = {"do": name or draw.choice(COLLECTIVES), "ranks": ranks, "group": index, "root": draw.choice(ranks)}
        return step | {"style": style, "length": length}

    def pause(ranks, seconds):
        how = draw.choice(["sleep", "sleep", "hold the GIL", "stop"])
        return {"do": "pause", "ranks": ranks, "how": how, "seconds": min(seconds, longest_pause)}

    def finish(ranks):
        living.difference_update(ranks)
        return {"do": "finish", "ranks": ranks, "how": draw.choice(ENDINGS)}

    if kind == "collective":
        return [collective(draw.choice(whole))]
    if kind == "ddp":
        index = draw.choice(whole)
        return [{"do": "ddp", "ranks": groups[index], "group": index}]
    if kind == "threads":
        calls = [collective(index) for index in draw.sample(whole, 2)]
        return [{"do": "threads", "ranks": sorted(living), "calls": calls}]
    if kind == "send":
        return [{"do": "send", "ranks": draw.sample(sorted(living), 2), "times": draw.randint(1, 3)}]
    if kind == "pause":
        return [pause(one, draw.choice([0.1, 0.8, 1.5]))]
    if kind == "finish":
        return [finish(one)]
    if kind == "last call":  # The hardest case: one member is gone while another has yet to come.
        call = collective(draw.choice(whole))
        late, first = draw.sample(call["ranks"], 2)
        return [pause([late], draw.choice([0.8, LONG_PAUSE])), call, finish([first])]
    return [{"do": kind, "ranks": one, "variant": draw.randrange(3)}]
