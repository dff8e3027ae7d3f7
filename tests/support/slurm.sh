#!/bin/bash
# A two-node SLURM on loopback, until it is sent SIGTERM. As root:
#   unshare --net tests/support/slurm.sh DIR
# The daemons listen on every address, hence the namespace. Clients enter it with nsenter, and set
# SLURM_CONF=DIR/slurm.conf. Jobs in the partition `urgent` pre-empt those in `main`.
set -euo pipefail
state=$1
host=$(hostname -s)
if [ "$(readlink /proc/self/ns/net)" = "$(readlink /proc/$PPID/ns/net)" ]; then
  echo "Start this with unshare --net." >&2
  exit 1
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo

mkdir -p "$state/controller"
echo CgroupPlugin=cgroup/v1 >"$state/cgroup.conf"
# A GPU that SLURM hands out, and that is not there.
touch "$state/gpu0"
echo "NodeName=127.0.0.2 Name=gpu File=$state/gpu0" >"$state/gres.conf"
# Nodes are named by address, since Lightning takes MASTER_ADDR from the node list.
cat >"$state/slurm.conf" <<EOF
ClusterName=bioveil
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller.pid
SlurmctldLogFile=$state/controller.log
SlurmdSpoolDir=$state/spool-%n
SlurmdPidFile=$state/%n.pid
SlurmdLogFile=$state/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
GresTypes=gpu
NodeName=127.0.0.2 NodeHostname=$host NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=16000 Gres=gpu:1
NodeName=127.0.0.3 NodeHostname=$host NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF
export SLURM_CONF=$state/slurm.conf

trap 'kill $(jobs -p); wait' EXIT
(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" 2>"$state/munge.log" &
until [ -S "$state/munge.socket" ]; do sleep 0.1; done
slurmctld -D -c 2>/dev/null &
for node in 127.0.0.2 127.0.0.3; do
  slurmd -D -N $node 2>/dev/null &
done
wait
