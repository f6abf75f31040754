#!/bin/bash
# Plays docker, sbatch, squeue and scancel, as far as the examples use them. A machine is a process.
# $IMAGE_SETTINGS is the image's variables, and then its entry point.
set -eu
names=state/stand-in
mkdir -p $names/logs

launch() {
    local name=$1
    shift
    setsid flock --no-fork "$names/$name.lock" "$@" >"$names/logs/$name.log" 2>&1 &
    echo $! >"$names/$name.pid"
}

running() { ! flock --nonblock --shared "$names/$1.lock" true; }

list() {
    for file in "$names"/*.pid; do
        name=$(basename "$file" .pid)
        if [ -e "$file" ] && running "$name"; then echo "$name"; fi
    done
    echo "someone-elses"
}

stop() { running "$1" && kill "$(cat "$names/$1.pid")"; }

case "$(basename "$0") $1" in
"docker run")
    passed=("PATH=$PATH")  # a container gets only the variables that are named
    shift
    while [[ $1 == --* ]]; do
        case $1 in
        --name) name=$2 && shift ;;
        --env) passed+=("$2=${!2}") && shift ;;
        --label | --stop-timeout | --cpus) shift ;;
        esac
        shift
    done
    launch "$name" env -i "${passed[@]}" $IMAGE_SETTINGS "${@:2}"
    ;;
"docker ps") [ "${*: -1}" = "{{.Names}}" ] && list ;;
"docker stop") stop "$2" ;;
sbatch*) SLURMD_NODENAME=node1 launch "${1#--job-name=}" sh -c "${*: -1}" ;;
squeue*) list ;;
scancel*) stop "${2#--name=}" ;;
esac
