import json
import random
from pathlib import Path

import pytest

from rankwise import LaunchError
from rankwise.launchers import expand_hostlist
from rankwise.launchers.hostlist import MOST_HOSTS

CASES = json.loads(Path(__file__).with_name("hostlists.json").read_text())


@pytest.mark.parametrize("case", CASES["valid"] + CASES["valid_with_suffix"], ids=lambda case: case["expr"])
def test_it_expands_as_slurm_does(case):
    assert expand_hostlist(case["expr"]) == case["hosts"]


@pytest.mark.parametrize("text", [*CASES["malformed"], "sh: scontrol: not found", "$(hostname)", "n" * 256])
def test_a_malformed_list_is_refused(text):
    with pytest.raises(LaunchError, match="is not a usable host list"):
        expand_hostlist(text)


def test_a_list_at_the_limit_is_expanded():
    assert len(expand_hostlist(f"n[1-{MOST_HOSTS}]")) == MOST_HOSTS


@pytest.mark.parametrize(
    "text",
    [f"n[1-{MOST_HOSTS}],m", "n[0-99999999999999]", "a[0-999]b[0-999]c[0-999]", f"[0-{'9' * 20}]" * 250],
    ids=["one over", "range", "product", "too many digits to print"],
)
def test_a_list_past_the_limit_is_refused_unexpanded(text):
    with pytest.raises(LaunchError, match="limit of 1,000,000"):
        expand_hostlist(text)


def random_list(rng):
    """A host list and its hosts, built side by side."""
    patterns, hosts = [], []
    for _ in range(rng.randint(1, 4)):
        pattern, names = "", [""]
        for _ in range(rng.randint(1, 3)):
            word, ranges, numbers = rng.choice(["n", "gpu-a", ".r", "_x9"]), [], []
            for _ in range(rng.randint(0, 3)):
                first, more, width = rng.choice([0, 7, 98, 999]), rng.randint(0, 3), rng.randint(1, 4)
                spelled = [f"{number:0{width}}" for number in range(first, first + more + 1)]
                ranges.append(f"{spelled[0]}-{spelled[-1]}" if more else spelled[0])
                numbers += spelled
            pattern += f"{word}[{','.join(ranges)}]" if ranges else word
            names = [name + word + number for name in names for number in numbers or [""]]
        patterns.append(pattern)
        hosts += names
    return rng.choice([",", " ", ", "]).join(patterns), hosts


def test_random_lists_expand_to_the_hosts_they_were_built_from():
    rng = random.Random(0)
    for _ in range(500):
        text, hosts = random_list(rng)
        assert sorted(expand_hostlist(text)) == sorted(hosts), text


def test_the_order_is_scontrols_with_any_number_of_brackets(cluster):
    text = ",".join("".join(f"{letter}[1-2,07]" for letter in "abcde"[:count]) for count in range(1, 6))
    assert expand_hostlist(text) == cluster.run(f"scontrol show hostnames '{text}'").stdout.split()


def test_a_damaged_list_gives_plain_names_or_a_launch_error():
    rng, refused = random.Random(1), 0
    for _ in range(500):
        text, _ = random_list(rng)
        at = rng.randrange(len(text))
        try:
            hosts = expand_hostlist(text[:at] + rng.choice(["", *"[],- ;\n\0é"]) + text[at + 1 :])
        except LaunchError:
            refused += 1
        else:
            assert all(hosts)
            assert not set("".join(hosts)) & set("[], ;\n\0é")
    assert 0 < refused < 500
