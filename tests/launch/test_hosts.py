"""Lists of hosts, allocations, and hosts that cannot take part."""

import collections
import os
import re
import shutil

import pytest
from conftest import LIBRARY
from ranks import HVDSHIM, SSH, settings

# It stands in for jsrun, and its rank file shows the placement.
JSRUN = """#!/bin/sh
cat "$2"
ranks=$(grep -c ^rank: "$2")
shift 2
case $1 in --smpiargs=*) echo "$1" && shift ;; esac
export JSM_NAMESPACE_SIZE=$ranks JSM_NAMESPACE_LOCAL_SIZE=$ranks
for rank in $(seq 0 $((ranks - 1))); do
    JSM_NAMESPACE_RANK=$rank JSM_NAMESPACE_LOCAL_RANK=$rank "$@" &
done
wait
"""


@pytest.fixture
def jsrun(workplace):
    workplace.write("bin/jsrun", JSRUN).chmod(0o755)
    workplace.env["PATH"] = f"{workplace.folder}/bin:{workplace.env['PATH']}"
    return workplace


def placement(place, *flags, **env):
    out = place.run(HVDSHIM, "run", "--jsrun", *flags, "true", env=env).out
    return list(collections.Counter(re.findall(r"hostname: (\S+);", out)).items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_host_file(jsrun, encoding):
    text = (
        "# the rack\r\n\r\n  a slots=2  # new\r\nb:3\r\nc.example.org\tSlots = 1 max_slots=8\r\n"
        "[fd77::1]:2\r\nfd77::2 slots=2\r\nfd77::3\r\nme@d\r\noff slots=0\r\nA"
    )
    (jsrun.folder / "hosts").write_bytes(text.encode(encoding))
    assert placement(jsrun, "--hostfile", "hosts") == [
        *(
            ("a", 3),
            ("b", 3),
            ("c.example.org", 1),
            ("fd77::1", 2),
            ("fd77::2", 2),
            ("fd77::3", 1),
            ("me@d", 1),
        )
    ]


def test_hosts_are_filled_in_order_and_flags_win(jsrun):
    env = settings(launch_hostfile="none")
    assert placement(jsrun, "-np", 5, "-H", "a:4, b:4,c:4", **env) == [("a", 4), ("b", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=2\nb slots=two\n", 'hosts:2: cannot read "b slots=two"'),
        ("a 4\n", 'hosts:1: cannot read "a 4"; write "host slots=4"'),
        ("a:-1\n", 'cannot read "a:-1"'),
        ("a;reboot\n", '"a;reboot" is not the name or address of a host'),
        ("me@-x\n", "is not the name or address"),
        ("a:99999999999999999999\n", "a has more than 1024 slots"),
        ("# none\n", "names no host with a slot"),
        ("a" * 300, "a host's name has at most 255 characters"),
        ("".join(f"n{i}\n" for i in range(5000)), "hosts:4097: there are more than 4096 hosts"),
        ("#" * 2**20 + "\na", "it is larger than 1 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_host_file(sandbox, text, message):
    sandbox.write("hosts", text)
    outcome = sandbox.run(HVDSHIM, "run", "--hostfile", "hosts", "true", ok=False)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_the_hosts_of_a_slurm_allocation(jsrun):
    env = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NODELIST": "n[08-10,12],r[1-2]x[3,5],solo",
        "SLURM_TASKS_PER_NODE": "2(x3),1(x5),3",
    }
    names = ["n08", "n09", "n10", "n12", "r1x3", "r1x5", "r2x3", "r2x5", "solo"]
    assert placement(jsrun, **env) == list(zip(names, [2, 2, 2, 1, 1, 1, 1, 1, 3]))
    assert placement(jsrun, "-np", 10, **env) == list(zip(names, [2] + [1] * 8))
    for nodes, message in [("n[1-999999999]", "more than 4096 hosts"), ("n[1-", "cannot read the range")]:
        outcome = jsrun.run(HVDSHIM, "run", "true", env={**env, "SLURM_JOB_NODELIST": nodes}, ok=False)
        assert message in outcome.err


def test_jsrun_in_an_lsf_allocation(jsrun):
    env = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "batch1 1 host1 8 host2 8 "}
    flags = ["-np", 3, "--tag-output", "--mpi-args", "-gpu -x A"]
    outcome = jsrun.run(HVDSHIM, "distribute", *flags, "sh", "-c", "echo $HVDSHIM_SIZE", env=env)
    threads = int(re.search(r"Thread.* (\d+)", jsrun.run("lscpu", env={"LC_ALL": "C"}).out)[1])
    ranks = [
        f"rank: {rank}: {{ hostname: {host}; cpu: {{{first * threads}-{end * threads - 1}}} ; "
        "gpu: * ; mem: * }"
        for rank, (host, first, end) in enumerate([("host1", 0, 4), ("host1", 4, 8), ("host2", 0, 8)])
    ]
    said = [line for line in outcome.out.splitlines() if line]
    assert said[:6] == ["overlapping_rs: allow", "cpu_index_using: logical", *ranks, "--smpiargs=-gpu -x A"]
    assert sorted(said[6:]) == [f"[rank {rank}] 3" for rank in range(3)]
    assert not jsrun.leftovers()


def test_names_users_and_addresses_keep_their_order(workplace):
    for hosts, expected in [
        ("root@host2,localhost,10.77.0.1:2", ["host2", "head", "host1", "host1"]),
        ("[fd77::2]:2,fd77::1", ["host2", "host2", "host1"]),
    ]:
        out = workplace.run(*workplace.cluster("sshd"), HVDSHIM, "run", *SSH, "-H", hosts, "hostname").out
        assert sorted(out.splitlines()) == [f"[rank {rank}] {host}" for rank, host in enumerate(expected)]


def test_settings_reach_an_mpi_program_on_every_host(workplace, mpi4):
    ini = "[launch]\nhosts = host1, host2:2\nssh_port = 2222\nssh_identity = /run/test ssh/key\n"
    ini += "interface = net0\nmpi_args = -x 'EXTRA=a b'\n"
    script = f'echo "$EXTRA $NCCL_SOCKET_IFNAME $HVDSHIM_LAUNCH_SSH_PORT"; exec {mpi4.program("legal")} basic'
    piped = ["bash", "-c", '"$0" run --config <(echo "$1") sh -c "$2"', HVDSHIM, ini, script]
    outcome = workplace.run(*workplace.cluster("sshd"), *piped)
    assert outcome.out.count("] a b net0 2222\n") == 3
    assert (outcome.report["ranks"], outcome.report["hosts"], outcome.report["routed"]) == (3, 2, 2)


def test_mpich_on_two_hosts(workplace):
    (workplace.folder / "bin").mkdir()
    for name, real in [("mpirun", "mpirun.mpich"), ("hydra_pmi_proxy", "hydra_pmi_proxy")]:
        (workplace.folder / "bin" / name).symlink_to(shutil.which(real))
    env = {"PATH": f"{workplace.folder}/bin:{os.environ['PATH']}"}
    program = LIBRARY.parent / "tests/mpich/fortran"
    outcome = workplace.run(
        *workplace.cluster("sshd"), HVDSHIM, "run", *SSH, "-H", "host1,host2", program, env=env
    )
    assert sorted(outcome.out.splitlines()) == ["[rank 0] ok", "[rank 1] ok"]


def test_hosts_that_cannot_be_reached_are_named(workplace):
    """host2 takes the connection and says nothing."""
    silent = "import socket, time; s = socket.create_server(('', 2223)); open('up', 'w'); time.sleep(99)"
    script = f'ip netns exec host2 python3 -c "{silent}" & until [ -e up ]; do sleep 0.05; done; "$@"'
    flags = ["-p", 2223, "--start-timeout", 2, "-H", "host1,host2,host9"]
    command = ["sh", "-c", script, "sh", HVDSHIM, "run", *flags, "true"]
    outcome = workplace.run(*workplace.cluster("sshd"), *command, ok=False, timeout=20)
    assert re.search("cannot reach host1: .*Connection refused", outcome.err)
    assert "host2 has not answered in 2.0 s" in outcome.err
    assert re.search("cannot reach host9: .*resolve", outcome.err)


@pytest.mark.parametrize(
    ("lost", "message"), [("libhvdshim.so", "host2 lacks the library"), ("hvdshim", "host2 cannot run /")]
)
def test_a_host_without_the_files_is_named(workplace, lost, message):
    for folder in ("opt", "other"):
        (workplace.folder / folder).mkdir()
        for path in (HVDSHIM, LIBRARY):
            shutil.copy(path, workplace.folder / folder)
    (workplace.folder / "other" / lost).unlink()
    shell = 'h=$1; shift; [ $h = host1 ] || set -- mount --bind other opt "&&" "$@"; '
    shell += '/run/testhosts --enter $h "$@"'
    workplace.write("shell", shell)
    command = ["opt/hvdshim", "run", "--remote-shell", "sh ./shell", "-H", "host1,host2", "true"]
    outcome = workplace.run(*workplace.cluster(), *command, ok=False, timeout=20)
    assert (message in outcome.err, "host1" in outcome.err) == (True, False), outcome.err


def test_ranks_that_do_not_start_are_named(workplace):
    workplace.write("shell", 'case "$*" in *_probe) shift; eval "$*" ;; *) exec sleep 100 ;; esac')
    flags = ["--remote-shell", "sh ./shell", "--start-timeout", 3, "-H", "host2"]
    outcome = workplace.run(*workplace.cluster(), HVDSHIM, "run", *flags, "true", ok=False, timeout=20)
    assert "the ranks on host2 have not started within start_timeout" in outcome.err
