from types import SimpleNamespace

import pytest

from rankwise import LaunchError
from rankwise.compat._join import read_request, under_launcher, without_launcher
from rankwise.launchers import detect
from rankwise.rendezvous.address import choose_address, derived_ports

SLURM = {
    "SLURM_JOB_ID": "41001",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NODELIST": "rack7-cn[009-010]",
}
BARE = {"RANK": "3", "WORLD_SIZE": "4"}
TORCHRUN = BARE | {"TORCHELASTIC_RUN_ID": "a", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "7", "MASTER_ADDR": "head"}
URL = {"dist_url": "tcp://mine:2000"}
DERIVED = derived_ports("slurm-41001.0")[0]


def place(env, **args):
    request = read_request(SimpleNamespace(**args), env)
    launched = detect(env)
    return without_launcher(request, env) if launched.launcher == "none" else under_launcher(request, launched, env)


@pytest.mark.parametrize(
    ("env", "args", "host", "port"),
    [
        (SLURM, URL, "rack7-cn009", DERIVED),
        (SLURM | {"HAND_DEFINE_DIST_URL": "1"}, URL, "mine", 2000),
        (SLURM | {"HAND_DEFINE_DIST_URL": "0"}, URL, "rack7-cn009", DERIVED),
        (SLURM | {"FIX_DISTRIBUTED_PORT_NUMBER": "7"}, URL, "rack7-cn009", DERIVED + 7),
        (SLURM | {"FIX_DISTRIBUTED_PORT_NUMBER": "-1", "MASTER_PORT": "3000"}, {}, "rack7-cn009", 2999),
        (SLURM | {"FIX_DISTRIBUTED_PORT_NUMBER": "7", "HAND_DEFINE_DIST_URL": "1"}, URL, "mine", 2000),
        (SLURM | TORCHRUN | {"FIX_DISTRIBUTED_PORT_NUMBER": "7"}, URL, "head", 1234),
        (BARE, URL, "mine", 2000),
        (BARE, {"dist_url": "tcp://[2001:db8::55]:2000"}, "2001:db8::55", 2000),
        (OPEN_MPI, URL, "mine", 2000),
        (OPEN_MPI | {"MASTER_PORT": "1234"}, URL | {"dist_on_itp": True}, "head", 1234),
        ({}, URL | {"rank": 3, "world_size": 4}, "mine", 2000),
        ({"MASTER_ADDR": "head"}, {"rank": "3", "world_size": "4", "dist_url": "env://"}, "head", 29500),
    ],
)
def test_where_the_job_meets(env, args, host, port):
    placement = place(env, **args)
    address = choose_address(placement, has_pmi=False)
    assert (placement.rank, placement.world_size) == (3, 4)
    assert (address.host, address.ports[0], address.channel) == (host, port, None)


def test_only_dinovs_family_reads_its_variables():
    env = SLURM | {"FIX_DISTRIBUTED_PORT_NUMBER": "7", "HAND_DEFINE_DIST_URL": "1"}
    assert under_launcher(read_request(SimpleNamespace(**URL)), detect(env), env) == detect(env)


@pytest.mark.parametrize("env", [SLURM, TORCHRUN, OPEN_MPI])
def test_a_file_url_counts_under_every_launcher(env):
    assert place(env, dist_url="file:///shared/my%20job").store_file == "/shared/my job"


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (-1, -1), (None, None), (None, 8), (0, 2)])
def test_the_numbers_from_a_parser_or_a_checkpoint_give_way(rank, size):
    args = {"rank": rank, "world_size": size}
    assert place(TORCHRUN, **URL, **args) == detect(TORCHRUN)
    assert place(TORCHRUN, **args) == detect(TORCHRUN)
    assert place({}, dist_url="env://", **args) is None


@pytest.mark.parametrize(
    ("env", "args", "message"),
    [
        (
            SLURM
            | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_NODEID": "0", "SLURM_STEP_NODELIST": "cn1"},
            URL | {"world_size": 8},
            "has started one rank",
        ),
        ({"RANK": "0", "WORLD_SIZE": "1"}, {"rank": 1, "world_size": 2}, "has started one rank"),
        ({}, URL | {"world_size": 2}, "args.world_size is 2, but no launcher .* args.rank is not set"),
        ({}, URL | {"rank": 1}, "args.rank is 1, but neither"),
        ({}, URL | {"rank": 2, "world_size": 2}, "rank 2 is not below world_size 2"),
        ({}, {"world_size": "two"}, "args.world_size='two' cannot be used"),
        (SLURM | {"FIX_DISTRIBUTED_PORT_NUMBER": "x"}, {}, "FIX_DISTRIBUTED_PORT_NUMBER=x must be an integer"),
        (SLURM | {"FIX_DISTRIBUTED_PORT_NUMBER": "70000"}, {}, f"=70000 must be .* added to {DERIVED}"),
    ],
)
def test_an_error_shows_the_values(env, args, message):
    with pytest.raises(LaunchError, match=message):
        place(env, **args)


@pytest.mark.parametrize(
    "url", ["auto", "head:2000", "tcp://head", "tcp://:2000", "tcp://head:99999", "file://", "file://a/b", "tcp://[:1"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(LaunchError) as caught:
        place(TORCHRUN, dist_url=url)
    assert str(caught.value) == f"args.dist_url is {url!r}, but must be env://, tcp://HOST:PORT or file:///PATH."
