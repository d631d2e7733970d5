# shellcheck shell=bash
# What testsshd and testslurm share. They stop no daemon: all end with the namespaces of scripts/testhosts.

PATH=$PATH:/usr/sbin:/sbin
rig=scripts/${0##*/}
logs=/run/logs

fail() {
    echo "$rig: $1" >&2
    exit 2
}

# Elsewhere the daemons and the mounts would be the real machine's.
if [ $# = 0 ] || [ ! -L /run/testhosts ] || [ ! /etc/hosts -ef /run/hosts ]; then
    fail "usage: scripts/testhosts COUNT $rig COMMAND..."
fi
[ "$(</proc/self/setgroups)" = allow ] || fail "needs root: the daemons cannot set their groups in a user namespace"
# shellcheck disable=SC2034 # for the scripts that read this one
mapfile -t hosts < <(grep -o 'host[0-9]\+$' /run/hosts)
mkdir -p $logs

# need PROGRAM PACKAGE
need() {
    command -v "$1" >/dev/null || fail "$1 is missing: install $2"
}

# start_on HOST DAEMON ARGUMENT...
# A session of its own hides the daemon from signals that are meant for the command's process group.
start_on() {
    local enter=(ip netns exec "$1")
    [ "$1" != head ] || enter=()
    # shellcheck disable=SC2016
    setsid --fork env -i PATH="$PATH" "${enter[@]}" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$@" \
        </dev/null >"$logs/${2##*/}-$1" 2>&1
}

# await WHAT CHECK...
await() {
    local deadline=$((SECONDS + 30))
    until "${@:2}"; do
        if ((SECONDS > deadline)); then
            tail -n 20 $logs/* >&2
            fail "$1 was not ready in 30 s"
        fi
        sleep 0.02
    done
}

run_command() {
    unset OMPI_MCA_plm_rsh_agent PRTE_MCA_plm_ssh_agent OMPI_MCA_plm_rsh_no_tree_spawn PRTE_MCA_plm_ssh_no_tree_spawn
    exec "$@"
}
