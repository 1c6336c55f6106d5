#!/usr/bin/env bash
# Run a two-node Slurm cluster in folder $1 until standard input closes. Start it in network and
# PID namespaces of its own: then only loopback exists, and no daemon or job outlives it.
set -euo pipefail
state=$1
host=$(hostname -s)
export SLURM_CONF=$state/slurm.conf

ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, glibc resolves no IPv4 name.
mkdir -p "$state"/{controller,n1,n2}
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
# A requeued job is held until its old credential has expired.
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller.pid
SlurmctldLogFile=$state/controller.log
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
SlurmdLogFile=$state/%n.log
SlurmdParameters=config_overrides
MessageTimeout=60
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=17001 CPUs=2 RealMemory=4000
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.1 Port=17002 CPUs=2 RealMemory=4000
PartitionName=test Nodes=n1,n2 Default=YES
CONF

mungekey --create --keyfile="$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld -c
slurmd -N n1
slurmd -N n2
touch "$state/started"
cat >/dev/null
