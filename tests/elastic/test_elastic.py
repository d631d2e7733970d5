"""The elastic driver, with programs that do not train: hosts, bans, limits and the discovery script."""

import re

import pytest
from ranks import HVDSHIM, settings

# Rank 0 says where the job runs.
SAY = '[ $HVDSHIM_RANK != 0 ] || echo "$HVDSHIM_RESTARTS $HVDSHIM_SIZE $(hostname) $*"; '
# Ranks that run different commands wait this long for each other's use of files.
DIVERGING = settings(stall_warn_after="1s")


def shell(script):
    return ("sh", "-c", SAY + script, "sh")


@pytest.mark.parametrize(("limit", "starts"), [("auto", 4), (0, 1), (2, 3)])
def test_a_program_that_always_fails(cluster, limit, starts):
    flags = ["-np", 2, "--on-failure", "restart", "--resume-args", "--from 'a b'"]
    command = shell("[ $HVDSHIM_RANK != 0 ] || exit 7")
    outcome = cluster.launch(*flags, *command, reset_limit=limit, ok=False)
    assert outcome.out.splitlines() == ["0 2 head ", *(f"{n} 2 head --from a b" for n in range(1, starts))]
    reason = "failed 4 times in a row" if limit == "auto" else f"reset_limit in [elastic] is {limit}"
    assert (outcome.status, reason in outcome.err.splitlines()[-1]) == (7, True), outcome.err
    assert not cluster.leftovers()


def test_too_few_hosts(cluster):
    outcome = cluster.launch("-np", 3, *shell(""), hosts="host1:2", host_wait="1s", ok=False)
    assert (outcome.status, outcome.out) == (1, "")
    assert re.search(
        r"needs 3 slots \(np\), and its hosts have 2; waiting.*\n.*within host_wait", outcome.err
    )


def test_a_ban_may_leave_too_few(cluster):
    command = shell("[ $(hostname) != host2 ] || exit 5")
    outcome = cluster.launch("-H", "host1,host2", "--min-np", 2, *command, ok=False)
    assert outcome.status == 5
    assert re.search("host2 is banned, .*\n.*needs 2 slots .* have 1; no more can come", outcome.err)


def test_without_min_np_a_host_that_is_needed_is_tried_again(cluster):
    command = shell("[ $HVDSHIM_RESTARTS$(hostname) != 0host2 ]")
    outcome = cluster.launch("-np", 2, "-H", "host1,host2", *command, on_failure="restart")
    assert (outcome.out.splitlines()[-1], "banned" in outcome.err) == ("1 2 host1 ", False)


def test_it_waits_for_hosts_and_uses_at_most_max_np(cluster):
    script = "[ -e shared/asked ] && printf 'host1\\nhost2:1\\nhost3\\n' || touch shared/asked"
    flags = ["--host-discovery-script", script, "--slots-per-host", 2, "-np", 2, "--max-np", 4]
    outcome = cluster.launch(*flags, "sh", "-c", "hostname >results/$HVDSHIM_RANK")
    assert "its hosts have 0; waiting for more" in outcome.err
    placed = [path.read_text().strip() for path in sorted(cluster.folder.glob("results/*"))]
    assert placed == ["host1", "host1", "host2", "host3"]


def test_a_banned_host_comes_back_after_its_cooldown(cluster):
    script = "case $HVDSHIM_RESTARTS$(hostname) in 0host1) exit 3 ;; 2*) ;; *) sleep 100 ;; esac"
    flags = ["-H", "host1,host2", "--min-np", 1, "--blacklist-cooldown-range", 3, 60]
    outcome = cluster.launch(*flags, *shell(script), change_timeout="1s")
    assert outcome.out.splitlines() == ["0 2 host1 ", "1 1 host2 ", "2 2 host2 "]
    assert re.search(
        "(?s)host1 is banned for 3 s, because a rank has failed.*hosts for 2 ranks now", outcome.err
    )


def test_the_cooldown_doubles_up_to_its_limit(cluster):
    flags = ["-H", "host1,host2", "-np", 2, "--reset-limit", 3]
    times = {"cooldown": "0.2s", "cooldown_max": "0.5s", "on_failure": "restart"}
    outcome = cluster.launch(*flags, *shell("[ $(hostname) != host2 ]"), **times, ok=False)
    assert re.findall(r"host2 is banned for (\S+) s", outcome.err) == ["0.2", "0.4", "0.5"]


def test_a_host_that_cannot_be_reached_is_left_out(cluster):
    outcome = cluster.launch(*shell(""), hosts="host9,host2", reset_limit=0)
    assert outcome.out == "0 1 host2 \n"
    assert "host9 is banned, because it is not ready" in outcome.err


@pytest.mark.parametrize("major", [4, 5])
def test_a_host_cut_off_by_the_network(cluster, major):
    """Its rank and its daemon must end by themselves."""
    cluster.use_open_mpi(major)
    # Like ssh, this does not learn what happens behind the cut.
    cluster.write(
        "shell", '/run/testhosts --enter "$@" || ip -n $1 link | grep -q "state UP" || exec sleep 100'
    )
    script = "[ $HVDSHIM_RESTARTS = 1 ] && exit; "
    script += "[ $HVDSHIM_RANK = 0 ] || { sleep 1; ip link set net0 down; }; sleep 100"
    outcome = cluster.launch(
        "--remote-shell", "sh ./shell", *shell(script), hosts="host1,host2", host_timeout="2s", env=DIVERGING
    )
    assert outcome.out.splitlines() == ["0 2 host1 ", "1 1 host1 "]
    assert re.search(
        "(?s)host2 has been silent .* cut off.*host2 is banned, because it does not answer", outcome.err
    )


NONSENSE = {
    "fails": ("echo no credentials >&2; exit 3", "failed with status 3: no credentials"),
    "hangs": ("sleep 100", "has not ended within start_timeout"),
    "babbles": ("echo '<html> 503'", "printed no list of hosts"),
    "floods": ("yes host1", "printed more than 1 MiB"),
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_a_discovery_script_that_goes_wrong(cluster, kind):
    wrong, message = NONSENSE[kind]
    cluster.write(
        "find hosts",
        f"#!/bin/sh\n[ -e shared/asked ] || {{ touch shared/asked; exec echo localhost:2; }}\n{wrong}",
    ).chmod(0o755)
    flags = ["--host-discovery-script", "find hosts", "--start-timeout", 3]
    outcome = cluster.launch(
        *flags, *shell("until grep -q 'stay as they were' shared/err; do sleep 0.05; done")
    )
    assert outcome.out == "0 2 head \n"
    assert re.fullmatch(
        f"hvdshim: warning: the discovery script {message}.*; the hosts stay as they were\n", outcome.err
    )
    outcome = cluster.launch(*flags, *shell(""), ok=False)  # only in its first run is that fatal
    assert (outcome.status, outcome.out, message in outcome.err) == (1, "", True)


def test_nothing_outlives_a_launcher_that_is_killed(cluster):
    script = "[ $HVDSHIM_RANK != 0 ] || kill -9 $(cat shared/launcher); sleep 100"
    outcome = cluster.launch(
        *shell(script), hosts="host1,host2", snapshot_interval="never", ok=False, env=DIVERGING
    )
    assert outcome.status == 137


def test_an_interrupted_job_is_not_restarted(cluster):
    script = "[ $HVDSHIM_RANK != 0 ] || kill $(cat shared/launcher); sleep 100"
    outcome = cluster.launch("-np", 2, *shell(script), on_failure="restart", ok=False)
    assert (outcome.status, outcome.out) == (143, "0 2 head \n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-np", 2, "--min-np", 3], "min_np must be at most np"),
        (
            ["-np", 1, "--min-np", 1, "--blacklist-cooldown-range", 9, 3],
            "cooldown_max in [elastic] is below cooldown",
        ),
        (["-np", 1, "--min-np", 1, "--resume-args", "'a"], "no closing quote"),
        (["--on-failure", "retry"], "--on-failure"),
        (["--reset-limit", "many"], "--reset-limit"),
    ],
)
def test_bad_settings(sandbox, flags, message):
    outcome = sandbox.run(HVDSHIM, "distribute", *flags, "true", ok=False)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
