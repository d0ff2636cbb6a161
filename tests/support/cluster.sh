#!/bin/bash
# A real three-node Slurm cluster on one Linux machine (needs root). cluster.py drives it.
#
#   cluster.sh up DIR            print "ready" when every node is idle; run until stdin closes
#   cluster.sh on HOST CMD...    inside the cluster: run CMD on HOST
#
#   login   10.77.0.10   slurmctld
#   gpu-a01 10.77.0.11   slurmd, 4 CPUs, 4 fake GPUs
#   gpu-a02 10.77.0.12   "
#   gpu-b7  10.77.0.13   "
#
# Everything lives in one PID + mount + network namespace, whose first process
# holds the bridge. Each host has its own network, UTS, IPC and mount namespace
# inside that. So the machine's network, /etc and /run are untouched, and no packet or
# name look-up can leave. When the first process ends, the kernel ends every daemon
# and job in the cluster, and nothing else: a test run that is killed leaves none.
#
# State is under DIR:
#   hosts/HOST   that host's /etc/hosts; rewrite it in place (`>`, not `sed -i`)
#   slurm/       the cluster's /etc/slurm;  log/   daemon logs;  home/   $HOME on every host
#   rsh          a stand-in for ssh, for the MPI launchers
set -euo pipefail

SELF=$(readlink -f "${BASH_SOURCE[0]}")
DIR=${CLUSTER_DIR:-}
NODES=(gpu-a01 gpu-a02 gpu-b7)
HOSTS=(login "${NODES[@]}")
declare -A ADDR=([login]=10.77.0.10 [gpu-a01]=10.77.0.11 [gpu-a02]=10.77.0.12 [gpu-b7]=10.77.0.13)
SYSTEM_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

die() { echo "cluster.sh: $*" >&2; exit 1; }

# wait_for SECONDS CMD...
wait_for() {
    local deadline=$((SECONDS + $1)); shift
    until "$@"; do ((SECONDS < deadline)) || return 1; sleep 0.1; done
}

write_config() {
    mkdir -p "$DIR"/{home,hosts,slurm,log,spool/ctld,dev,munge}
    local host i
    for host in "${HOSTS[@]}"; do
        { echo "127.0.0.1 localhost"; for i in "${HOSTS[@]}"; do echo "${ADDR[$i]} $i"; done; } >"$DIR/hosts/$host"
        mkdir -p "$DIR/spool/$host" "$DIR/tmp/$host"
    done
    printf '%s: files\n' passwd group shadow hosts networks protocols services >"$DIR/nsswitch.conf"
    : >"$DIR/resolv.conf"
    (umask 077; head -c 128 /dev/urandom >"$DIR/munge/key")
    for i in 0 1 2 3; do mknod "$DIR/dev/nvidia$i" c 1 3; done   # aliases of /dev/null

    echo "Name=gpu File=$DIR/dev/nvidia[0-3]" >"$DIR/slurm/gres.conf"
    # slurmd insists on a cgroup plugin though none is used; autodetection fails under
    # `ip netns exec`, which hides /sys/fs/cgroup. v1 loads without looking.
    echo "CgroupPlugin=cgroup/v1" >"$DIR/slurm/cgroup.conf"
    cat >"$DIR/slurm/slurm.conf" <<CONF
ClusterName=testbed
SlurmctldHost=login(${ADDR[login]})
SlurmUser=root
AuthType=auth/munge
StateSaveLocation=$DIR/spool/ctld
SlurmdSpoolDir=$DIR/spool/%n
TmpFS=$DIR/tmp/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$DIR/log/slurmctld.log
SlurmdLogFile=$DIR/log/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
AuthInfo=cred_expire=10
GresTypes=gpu
$(for host in "${NODES[@]}"; do
    echo "NodeName=$host NodeAddr=${ADDR[$host]} Sockets=1 CoresPerSocket=4 ThreadsPerCore=1 RealMemory=4000 Gres=gpu:4"
done)
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=preemptible Nodes=ALL MaxTime=INFINITE PriorityTier=1 GraceTime=40
PartitionName=abrupt Nodes=ALL MaxTime=INFINITE PriorityTier=1
PartitionName=urgent Nodes=ALL MaxTime=INFINITE PriorityTier=2
CONF
    printf '#!/bin/sh\nCLUSTER_DIR=%q exec %q _rsh "$@"\n' "$DIR" "$SELF" >"$DIR/rsh"
    chmod +x "$DIR/rsh"
}

# --- these run inside the cluster's PID namespace ---------------------------------

# on HOST CMD...: replace this shell by CMD, on HOST.
on() {
    local host=$1; shift
    [[ -s /run/hosts/$host ]] || die "no such host: $host"
    exec nsenter --target "$(<"/run/hosts/$host")" --net --uts --ipc --mount env --chdir="$PWD" "$@"
}

# Like ssh: a fresh environment, and the words are joined and given to a shell.
_rsh() {
    while [[ $1 == -* ]]; do shift; done
    local host=$1; shift
    on "$host" env -i PATH=$SYSTEM_PATH HOME="$DIR/home" USER=root sh -c "$*"
}

# Holds one host's namespaces open.
_host() {
    hostname "$1"
    mount --bind "$DIR/hosts/$1" /etc/hosts
    mount -t tmpfs tmpfs /dev/shm
    echo $$ >"/run/hosts/$1"
    exec sleep infinity
}

all_idle() { [[ $( (on login sinfo -h -N -p main -t idle -o %T) 2>/dev/null | grep -cx idle) == "${#NODES[@]}" ]]; }

# Process 1 of the cluster.
_init() {
    local host
    mount -t proc proc /proc
    mount --bind "$DIR/nsswitch.conf" /etc/nsswitch.conf
    mount --bind "$DIR/resolv.conf" /etc/resolv.conf
    mount --bind "$DIR/slurm" /etc/slurm
    mount -t tmpfs -o mode=755 tmpfs /run   # private `ip netns` names and munge socket
    mkdir /run/hosts /run/munge
    # `srun --mpi=pmix` opens libpmix.so, a link only libpmix-dev ships; add it privately.
    local pmix
    for pmix in /usr/lib/*/pmix2/lib; do
        [[ -e $pmix/libpmix.so.2 && ! -e $pmix/libpmix.so ]] || continue
        cp -a "$pmix" /run/pmix
        ln -s libpmix.so.2 /run/pmix/libpmix.so
        mount --bind /run/pmix "$pmix"
    done

    ip link add br0 type bridge
    ip link set br0 up
    for host in "${HOSTS[@]}"; do
        ip netns add "$host"
        ip link add "v-$host" type veth peer name eth0 netns "$host"
        ip link set "v-$host" master br0 up
        ip -n "$host" link set eth0 addrgenmode none
        ip -n "$host" address add "${ADDR[$host]}/24" dev eth0
        ip -n "$host" link set eth0 up
        ip -n "$host" link set lo up
        ip netns exec "$host" unshare --uts --ipc --mount "$SELF" _host "$host" &
        wait_for 10 test -s "/run/hosts/$host"
    done

    # One munged serves all hosts: its socket is a file, and they share /run.
    munged --key-file="$DIR/munge/key" --seed-file="$DIR/munge/seed" \
        --log-file=/run/munge/log --pid-file=/run/munge/pid
    (on login slurmctld -c)
    for host in "${NODES[@]}"; do (on "$host" slurmd -c); done
    wait_for 60 all_idle
    echo ready
    cat <&0 >/dev/null &
    wait $!   # and reap orphans meanwhile
}

case ${1:-} in
    up)
        DIR=$2
        write_config
        exec env -i --default-signal PATH=$SYSTEM_PATH CLUSTER_DIR="$DIR" \
            unshare --pid --kill-child --net --mount "$SELF" _init
        ;;
    on | _init | _host | _rsh) "$@" ;;
    *) die "usage: cluster.sh up DIR | on HOST CMD..." ;;
esac
