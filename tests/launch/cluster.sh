#!/bin/bash
# cluster.sh start|stop DIR: a throw-away SLURM on loopback, for the tests of launch/train.sbatch. It needs root.
# Its two nodes are both this machine, and their GPUs are only names. Its configuration is DIR/slurm.conf.
set -euo pipefail
dir=$2
export SLURM_CONF=$dir/slurm.conf

start() {
    mkdir -p "$dir/state"
    cat >"$SLURM_CONF" <<CONF
ClusterName=cm6
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$dir/munge.socket,cred_expire=10
StateSaveLocation=$dir/state
SlurmctldPidFile=$dir/slurmctld.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdSpoolDir=$dir/spool-%n
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmdLogFile=$dir/slurmd-%n.log
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MailProg=/bin/true
KillWait=20
GresTypes=gpu
NodeName=DEFAULT CPUs=32 RealMemory=256000 Gres=gpu:2
NodeName=one NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=16818
NodeName=two NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=16819
PartitionName=gpu Nodes=ALL Default=YES
CONF
    printf 'Name=gpu File=/dev/%s\n' null zero >"$dir/gres.conf"
    mungekey --create --force --keyfile="$dir/munge.key"
    munged --key-file="$dir/munge.key" --socket="$dir/munge.socket" --pid-file="$dir/munged.pid" \
        --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"
    slurmctld -c
    slurmd -N one
    slurmd -N two
    for _ in {1..150}; do
        [[ $(sinfo --noheader --format=%T) == idle ]] && return
        sleep 0.2
    done
    tail "$dir"/*.log
    return 1
}

stop() {
    scancel --partition=gpu || true
    for _ in {1..60}; do
        [[ -z $(squeue --noheader) ]] && break
        sleep 0.5
    done
    for daemon in slurmd-one slurmd-two slurmctld munged; do
        pid=$(cat "$dir/$daemon.pid") || continue
        if [[ $(cat "/proc/$pid/comm") == "${daemon%-*}" ]]; then kill "$pid"; fi
    done
}

case $1 in
start) start ;;
stop) stop ;;
*) exit 2 ;;
esac
