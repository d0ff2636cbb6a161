import pytest

from rankwise import LaunchError
from rankwise.launchers import Placement, detect
from rankwise.rendezvous.address import Address, choose_address, derived_ports, endpoint, is_loopback

STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_STEP_NODELIST=cn[03-04]"
OMPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1"
HYDRA = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1"
BARE = "RANK=1 WORLD_SIZE=2"
AGENT = "TORCHELASTIC_RUN_ID=a TORCHELASTIC_USE_AGENT_STORE=True"
STEP_PORTS = derived_ports("slurm-7.0")


def address(env, has_pmi=False):
    return choose_address(detect(dict(word.split("=") for word in env.split())), has_pmi=has_pmi)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (f"{STEP} SLURM_JOB_NODELIST=cn[01-04]", Address("cn03", STEP_PORTS)),
        (f"{STEP} MASTER_ADDR=cn03-fast", Address("cn03-fast", STEP_PORTS)),
        (f"{STEP} MASTER_PORT=1234", Address("cn03", (1234,))),
        (f"{STEP} RANKWISE_HOST_SUFFIX=i", Address("cn03i", STEP_PORTS)),
        (f"{STEP} SLURM_STEP_NODELIST=cn03", Address("127.0.0.1", STEP_PORTS)),
        (f"{BARE} MASTER_ADDR=[2001:db8::55]", Address("2001:db8::55", (29500,))),
        (f"{BARE} LOCAL_WORLD_SIZE=2 MASTER_ADDR=::1", Address("::1", (29500,))),
        (f"{BARE} LOCAL_WORLD_SIZE=2 MASTER_ADDR=boxa", Address("127.0.0.1", (29500,))),
        (f"{BARE} LOCAL_WORLD_SIZE=2 MASTER_ADDR=boxa MASTER_PORT=5 {AGENT}", Address("boxa", (5,))),
        (f"{OMPI} OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=j", Address("127.0.0.1", derived_ports("j"))),
        (f"{OMPI} PMIX_NAMESPACE=j", Address(None, derived_ports("j"), "file")),
        (f"{OMPI} LSB_JOBID=j LSB_HOSTS=n1,n2", Address("n1", derived_ports("j"), "file")),
        (f"{OMPI} PMIX_NAMESPACE=j MASTER_ADDR=n2", Address("n2", derived_ports("j"))),
    ],
)
def test_where_a_job_meets(env, expected):
    assert address(env) == expected


def test_hydra_passes_the_address_over_pmi_unless_the_user_gave_one():
    assert address(HYDRA, has_pmi=True) == Address(None, (0,), "pmi")
    assert address(f"{HYDRA} MASTER_ADDR=n1", has_pmi=True) == Address("n1", (29500,))


def test_a_sites_own_placement_is_taken_at_its_word():
    placement = Placement(rank=1, world_size=2, launcher="openmpi", host="n1", job_id="j")
    assert choose_address(placement, has_pmi=True) == Address("n1", derived_ports("j"))


@pytest.mark.parametrize(
    ("env", "fix"),
    [
        (OMPI, "-x MASTER_ADDR="),
        (HYDRA, "-genv MASTER_ADDR"),
        (BARE, "Set MASTER_ADDR="),
        (f"{OMPI} MASTER_ADDR=localhost", "loopback address, but this job runs on several hosts"),
    ],
)
def test_an_address_that_cannot_be_found_gives_the_fix(env, fix):
    with pytest.raises(LaunchError, match=fix):
        address(env)


def test_each_step_has_its_own_ports_below_the_ephemeral_range():
    sequences = {derived_ports(f"slurm-{job}.{step}") for job in range(100) for step in range(10)}
    assert len(sequences) == 1000
    assert all(len(set(ports)) > 1 and min(ports) > 1024 and max(ports) < 32768 for ports in sequences)


def test_loopback_and_ipv6_spellings():
    hosts = ["127.0.1.1", "::1", "localhost", "10.0.0.1", "boxa"]
    assert [host for host in hosts if is_loopback(host)] == hosts[:3]
    assert (endpoint("2001:db8::55", 5), endpoint("boxa", 5)) == ("[2001:db8::55]:5", "boxa:5")
