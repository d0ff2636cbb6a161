"""Environments written from each launcher's documentation, and from what users report."""

import json
import shlex

import pytest

from rankwise import LaunchError
from rankwise.launchers import Placement, detect

STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_STEP_NODELIST=cn[03-04]"
SBATCH = "SLURM_JOB_ID=41001 SLURM_NTASKS=8 SLURM_NNODES=2 SLURM_PROCID=0 SLURM_NODEID=0 SLURM_LOCALID=0"
TORCHRUN = "TORCHELASTIC_RUN_ID=a RANK=6 WORLD_SIZE=8 LOCAL_RANK=2"
BARE = "RANK=1 WORLD_SIZE=2"
OMPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"
HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
AWS = "AWS_BATCH_JOB_NUM_NODES=3 AWS_BATCH_JOB_MAIN_NODE_INDEX=2"
AWS_MAIN = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


def environment(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


def vertex(pool, index):
    pools = {"workerpool0": ["w0:2222"], "workerpool1": ["w1:2222", "w2:2222"], "workerpool2": ["r:2222"]}
    return f"CLUSTER_SPEC='{json.dumps({'cluster': pools, 'task': {'type': pool, 'index': index}})}'"


# The environment, then "launcher rank/size" and any other fields.
PLACEMENTS = {
    "plain": ("", "none 0/1 local_rank=0 host=None port=None notice=None"),
    "empty and -1": ("RANK=-1 WORLD_SIZE= LOCAL_RANK=-1 SLURM_PROCID=", "none 0/1"),
    "accelerate, one process": ("MASTER_ADDR=h MASTER_PORT=29500", "none 0/1 host=None"),
    "torchrun": (
        f"{TORCHRUN} LOCAL_WORLD_SIZE=4 GROUP_RANK=1 GROUP_WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True",
        "torchrun 6/8 local_rank=2 local_size=4 node_rank=1 node_count=2 job_id=a opens_store=False",
    ),
    "torchrun without an id": (f"{TORCHRUN} TORCHELASTIC_RUN_ID=none", "torchrun 6/8 job_id=None"),
    "torchrun in a step": (f"{STEP} SLURM_LOCALID=0 {TORCHRUN}", "torchrun 6/8 local_rank=2 host=None"),
    "deepspeed": (
        "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1",
        "env 5/8 local_rank=1 local_size=4 node_rank=1",
    ),
    "Ray, Azure ML": (f"{BARE} LOCAL_RANK=0 NODE_RANK=1", "env 1/2 local_rank=0 node_rank=1"),
    "PyTorchJob": (f"{BARE} MASTER_ADDR=job-master-0", "env 1/2 local_rank=None host=job-master-0"),
    "empty local rank": (f"{BARE} LOCAL_RANK=", "env 1/2 local_rank=None"),
    "IPv6": (f"{BARE} MASTER_ADDR=2001:db8::55 MASTER_PORT=29500", "env 1/2 host=2001:db8::55 port=29500"),
    "IPv6 in brackets": (f"{BARE} MASTER_ADDR=[2001:db8::55]", "env 1/2 host=2001:db8::55"),
    "step list, not job list": (f"{STEP} SLURM_JOB_NODELIST=cn[01-04]", "slurm 3/4 host=cn03 node_count=2"),
    "explicit address": (f"{STEP} MASTER_ADDR=cn03-fast", "slurm 3/4 host=cn03-fast"),
    "host suffix": (f"{STEP} RANKWISE_HOST_SUFFIX=i", "slurm 3/4 host=cn03i"),
    "task counts": (f"{STEP} SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE='2(x2)'", "slurm 3/4 local_size=2"),
    "size exported before srun": (f"{STEP} WORLD_SIZE=4", "slurm 3/4"),
    "rank copied from srun": (f"{STEP} RANK=3 WORLD_SIZE=4", "slurm 3/4 host=cn03"),
    "rank and address copied": (f"{STEP} RANK=3 WORLD_SIZE=4 MASTER_ADDR=h", "slurm 3/4 host=h job_id=slurm-7.0"),
    "rank exported once": (f"{STEP} RANK=0 WORLD_SIZE=4", "slurm 3/4 host=cn03"),
    "rank alone copied": (f"{STEP} RANK=3", "slurm 3/4 notice=None"),
    "deepspeed in a step": (f"{STEP} RANK=1 WORLD_SIZE=4 CROSS_RANK=0", "env 1/4"),
    "SageMaker's mpirun": (
        f"""{OMPI} SM_HOSTS='["algo-1","algo-2"]' SM_CURRENT_HOST=algo-2""",
        "openmpi 1/2 host=algo-1",
    ),
    "PALS with Intel's variable": ("PALS_RANKID=1 WORLD_SIZE=4 MPI_LOCALRANKID=1", "pals 1/4"),
    "PALS on its one host": ("PALS_RANKID=1 PALS_LOCAL_SIZE=4 RANKWISE_HOSTS=n1", "pals 1/4"),
    "Flux under mpiexec": (f"{HYDRA} PMI_RANK=5 PMI_SIZE=6 FLUX_TASK_RANK=5 FLUX_JOB_SIZE=6", "flux 5/6"),
    "mpiexec under Flux": (f"{HYDRA} FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2", "mpich 3/4"),
    "self-spawned in a step": (f"{STEP} RANK=6 WORLD_SIZE=8", "env 6/8 job_id=None"),
    "srun in salloc": (f"{STEP} SLURM_JOB_NAME=interactive", "slurm 3/4"),
    "Slurm's MPI plugins": (f"{STEP} PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3", "slurm 3/4"),
    "one task": ("SLURM_PROCID=0 SLURM_NTASKS=1", "none 0/1 notice=None"),
    "a step id alone": ("SLURM_STEP_ID=0", "none 0/1"),
    "Open MPI 5": (f"{OMPI} PRTE_LAUNCHED=1 OMPI_COMM_WORLD_NODE_RANK=1", "openmpi 1/2 node_rank=None"),
    "Open MPI in a step": (f"{STEP} {OMPI} WORLD_SIZE=2", "openmpi 1/2 host=None"),
    "Open MPI on Azure": (
        f"{OMPI} AZ_BATCH_MASTER_NODE=10.0.0.4:6000",
        "openmpi 1/2 host=10.0.0.4 port=None",
    ),
    "Open MPI in LSF": (f"{OMPI} LSB_JOBID=9 LSB_MCPU_HOSTS='n1 4 n2 4'", "openmpi 1/2 host=n1 job_id=9"),
    "Hydra in PBS": (f"{HYDRA} PBS_JOBID=5.pbs", "mpich 3/4 local_rank=1 local_size=2 job_id=5.pbs"),
    "Hydra in Grid Engine": (f"{HYDRA} SGE_ROOT=/sge JOB_ID=5 SGE_TASK_ID=2", "mpich 3/4 job_id=5.2"),
    "a stranger's JOB_ID": (f"{HYDRA} JOB_ID=5", "mpich 3/4 job_id=None"),
    "PMI": ("PMI_RANK=1 PMI_SIZE=2", "pmi 1/2"),
    "MVAPICH": (
        "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2",
        "mvapich 3/4 local_rank=1 local_size=2",
    ),
    "PALS": (
        "PALS_RANKID=5 PMI_RANK=5 PMI_SIZE=8 PALS_LOCAL_RANKID=1 PALS_NODEID=1 PALS_APID=x",
        "pals 5/8 local_rank=1 node_rank=1 job_id=x",
    ),
    "jsrun": (
        "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 LSB_HOSTS='batch1 n1 n1 n2 n2'",
        "jsrun 3/4 local_rank=1 host=n1",
    ),
    "Flux in a step": (
        f"{STEP} FLUX_TASK_RANK=5 FLUX_JOB_SIZE=6 FLUX_TASK_LOCAL_ID=2 FLUX_JOB_NNODES=2 FLUX_JOB_ID=ƒ2a",
        "flux 5/6 local_rank=2 node_count=2 job_id=ƒ2a",
    ),
    "Kubeflow Trainer": (
        "PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=n-0.job PET_MASTER_PORT=29500",
        "kubeflow 1/2 local_rank=0 node_rank=1 node_count=2 host=n-0.job port=29500",
    ),
    "SageMaker": (
        """SM_HOSTS='["algo-1","algo-10","algo-2"]' SM_CURRENT_HOST=algo-2 TRAINING_JOB_NAME=j""",
        "sagemaker 2/3 host=algo-1 job_id=j",
    ),
    "Vertex primary": (vertex("workerpool0", 0), "vertex 0/3 host=w0 port=2222"),
    "Vertex worker": (vertex("workerpool1", 1), "vertex 2/3 host=w0"),
    "Vertex reduction server": (vertex("workerpool2", 0), "none 0/1"),
    "AWS Batch main": (f"{AWS} AWS_BATCH_JOB_NODE_INDEX=2 AWS_BATCH_JOB_ID=j#2", "aws-batch 0/3 job_id=j"),
    "AWS Batch child": (
        f"{AWS} AWS_BATCH_JOB_NODE_INDEX=0 {AWS_MAIN}=10.0.0.4",
        "aws-batch 2/3 host=10.0.0.4",
    ),
    "SkyPilot": (
        "SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_IPS='10.0.0.4\n10.0.0.5' SKYPILOT_TASK_ID=t",
        "skypilot 1/2 host=10.0.0.4 job_id=t",
    ),
    "torchrun on a platform": (f"PET_NODE_RANK=1 PET_NNODES=2 {TORCHRUN}", "torchrun 6/8"),
}


@pytest.mark.parametrize(("env", "expected"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_placement(env, expected):
    found = detect(environment(env))
    names = [word.partition("=")[0] for word in expected.split()[2:]]
    fields = [f"{name}={getattr(found, name)}" for name in names]
    assert [found.launcher, f"{found.rank}/{found.world_size}", *fields] == expected.split()


@pytest.mark.parametrize(
    ("env", "fix"),
    [
        (SBATCH, "put `srun` before"),
        (f"{SBATCH} WORLD_SIZE=8 MASTER_ADDR=cn01", "put `srun` before"),
        (f"{SBATCH} SLURM_STEP_ID=-5", "put `srun` before"),
        (f"{SBATCH} SLURM_STEP_ID=-6 SLURM_STEP_NUM_TASKS=1", "put `srun` before"),
        (f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8", "put `srun` before"),
        (f"{STEP} {SBATCH} SLURM_JOB_NODELIST=cn[08-09]", "put `srun` before"),  # Submitted from a step.
        ("SLURM_NTASKS=6", "put `srun` before"),
        ("LSB_JOBID=9 LSB_HOSTS='n1 n2'", "put `mpiexec` before"),
        (f"{STEP} RANK=0 WORLD_SIZE=1", "Unset them"),
        (f"{STEP} TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1 GROUP_WORLD_SIZE=1", "`rankwise run`"),
    ],
)
def test_a_process_that_runs_alone_in_a_larger_job_says_so(env, fix):
    placement = detect(environment(env))
    assert placement.world_size == 1
    assert fix in placement.notice


@pytest.mark.parametrize(
    ("env", "named"),
    [
        *((f"RANK={bad} WORLD_SIZE=2", f"RANK='{bad}'") for bad in ("one", "1.0", "-2", "1_0", "²", "$RANK")),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE=0"),
        ("RANK=1", "RANK=1 is set, but WORLD_SIZE is not"),
        ("WORLD_SIZE=2 RANK=-1", "WORLD_SIZE=2 is set, but RANK is not"),
        ("LOCAL_RANK=2", "LOCAL_RANK=2"),
        (f"{BARE} LOCAL_RANK=1 LOCAL_WORLD_SIZE=1", "LOCAL_WORLD_SIZE=1"),
        (f"{BARE} LOCAL_WORLD_SIZE=4", "LOCAL_WORLD_SIZE=4"),
        (f"{BARE} MASTER_PORT=65536", "MASTER_PORT='65536'"),
        (f"{BARE} MASTER_ADDR=h:29500", "MASTER_ADDR='h:29500'"),
        (f"{BARE} MASTER_ADDR='sh: scontrol: not found'", "MASTER_ADDR='sh: scontrol"),
        ("TORCHELASTIC_RUN_ID=a", "RANK is not"),
        (f"{STEP} WORLD_SIZE=8", "WORLD_SIZE=8 is set, but slurm started 4"),
        (f"{STEP} SLURM_PROCID=", "SLURM_PROCID is not"),
        (f"{STEP} SLURM_STEP_NODELIST=cn[03", "SLURM_STEP_NODELIST='cn[03'"),
        (f"{STEP} SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=4", "SLURM_STEP_TASKS_PER_NODE='4'"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_PROCID=1"),
        ("RANK=0 WORLD_SIZE=100000000", "WORLD_SIZE=100000000"),
        (f"{OMPI} WORLD_SIZE=8", "WORLD_SIZE=8 is set, but openmpi started 2"),
        *(
            (f"{name}=2", f"{name}=2 is set, but")
            for prefix in ("OMPI_COMM_WORLD", "PMI", "MV2_COMM_WORLD", "JSM_NAMESPACE")
            for name in (f"{prefix}_RANK", f"{prefix}_SIZE")
        ),
        (f"{SBATCH} OMPI_COMM_WORLD_SIZE=8", "OMPI_COMM_WORLD_RANK is not"),
        ("PMIX_RANK=1", "PMIX_RANK=1"),
        ("MPI_LOCALRANKID=0 PMI_PORT=h:1 PMI_ID=0", "without -pmi-port"),
        ("PALS_RANKID=1", "Export WORLD_SIZE"),
        ("PALS_RANKID=1 PALS_LOCAL_SIZE=4 RANKWISE_HOSTS=n1,n2", "Export WORLD_SIZE"),
        ("PET_NNODES=2 PET_NPROC_PER_NODE=auto", "PET_NNODES=2 is set without PET_NODE_RANK"),
        ("FLUX_TASK_RANK=1", "FLUX_JOB_SIZE is not"),
        ("RANK=1 WORLD_SIZE=8 PET_NNODES=2 PET_NPROC_PER_NODE=4", "`rankwise run`"),
        ("PET_NNODES=1:4 PET_RDZV_ENDPOINT=h:1", "PET_NNODES=1:4"),
        ("SM_CURRENT_HOST=algo-1 SM_HOSTS=algo-1", "SM_HOSTS='algo-1'"),
        ("""SM_CURRENT_HOST=algo-3 SM_HOSTS='["algo-1"]'""", "SM_CURRENT_HOST='algo-3'"),
        ("""SM_HOSTS='["algo-1","algo-2"]'""", "SM_CURRENT_HOST is not"),
        ("CLUSTER_SPEC={}", "CLUSTER_SPEC='{}'"),
        (vertex("workerpool1", -1), "CLUSTER_SPEC="),
        (vertex("worker", 0), "CLUSTER_SPEC="),
        (AWS, "AWS_BATCH_JOB_NODE_INDEX is not"),
        (f"{AWS} AWS_BATCH_JOB_NODE_INDEX=1", f"{AWS_MAIN} is not"),
        ("SKYPILOT_NODE_RANK=1", "SKYPILOT_NUM_NODES is not"),
    ],
)
def test_a_bad_or_half_set_value_is_named(env, named):
    with pytest.raises(LaunchError) as caught:
        detect(environment(f"{env} API_TOKEN=secret"))
    assert named in str(caught.value)
    assert "secret" not in str(caught.value)


def test_only_the_winners_variables_are_read_and_kept():
    placement = detect(environment(f"{STEP} SLURM_PROCID=junk {TORCHRUN} API_TOKEN=secret"))
    assert placement.variables == environment(TORCHRUN)


@pytest.mark.parametrize(
    "fields", [{"rank": "0"}, {"rank": True}, {"world_size": None}, {"node_count": 3}, {"port": 0}], ids=str
)
def test_a_sites_own_placement_is_checked(fields):
    with pytest.raises(LaunchError, match=f"^{next(iter(fields))} "):
        Placement(**{"rank": 0, "world_size": 2, "launcher": "ours", **fields})


def test_importing_loads_neither_torch_nor_the_means_to_communicate(jobs):
    source = """
        import sys, rankwise.launchers
        print({"torch", "numpy", "socket", "subprocess"} & set(sys.modules))
    """
    assert jobs.start(source, cold=True).wait().stdout == "set()\n"
