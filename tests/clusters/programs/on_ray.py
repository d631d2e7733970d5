"""Executors on Ray, and the scenarios that only Ray has."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import losses
import processes
import ray
import scenarios
from hvdshim import JobError, PlacementTimeout
from hvdshim.ray import RayExecutor
from scenarios import raises, variables


def make(workers, **options):
    return RayExecutor(num_workers=workers, **options)


def make_on_hosts(workers, **options):
    return RayExecutor(num_hosts=workers, **options)


def make_elastic(least, most, **options):
    """Two of these workers fit: one on each host, or both on a local instance."""
    cpus = ray.cluster_resources()["CPU"] / 2 if ray.is_initialized() else os.cpu_count() / 2
    return RayExecutor(min_workers=least, max_workers=most, cpus_per_worker=cpus, **options)


def start_cluster():
    """The driver's host and host1, with two CPUs and two GPUs each. Ray does not look at the GPUs."""
    start = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=2", "--num-gpus=2"]
    start += ["--disable-usage-stats", "--object-store-memory=100000000", "--node-ip-address"]
    # The token goes into the test's own home folder, which both hosts have.
    subprocess.run([start[0], "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    head = os.environ["RAY_ADDRESS"] = "10.77.0.254:6379"
    subprocess.run([*start, "10.77.0.254", "--head", "--include-dashboard=false"], check=True)
    join = ["env", f"PYTHONPATH={os.environ['PYTHONPATH']}", *start, "10.77.0.1", "--address", head]
    subprocess.run(["/run/testhosts", "--enter", "host1", shlex.join(join)], check=True)
    ray.init(_node_ip_address="10.77.0.254")


def gives_resources_back(_):
    def taken():
        return ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]

    assert not processes.until_empty(taken)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def shares_out_hosts_and_gpus(make):
    def where():
        return socket.gethostname(), *variables("CUDA_VISIBLE_DEVICES")

    with make(2, num_workers_per_host=2, use_gpu=True) as executor:
        seen = executor.run(where)
    assert seen == [("head", "0"), ("head", "1"), ("host1", "0"), ("host1", "1")], seen
    with raises(PlacementTimeout, "3 hosts", "on 2 nodes"):
        make(3, placement_timeout=0.5).start()


def gives_only_reserved_gpus(_):
    with make(3, gpus_per_worker=1) as three, make(1, use_gpu=True) as one:
        seen = [
            place
            for executor in (three, one)
            for place in executor.run(lambda: (socket.gethostname(), *variables("CUDA_VISIBLE_DEVICES")))
        ]
    assert sorted(seen) == [(host, gpu) for host in ("head", "host1") for gpu in "01"], seen
    with make(1, cpus_per_worker=2) as none:
        assert none.run(variables, ["CUDA_VISIBLE_DEVICES"]) == [[""]]


def listens_on_loopback(_):
    listening = subprocess.check_output(["ss", "-Hltn"], text=True).split()[3::5]
    assert listening and all("127.0.0.1" in address for address in listening), listening


def keeps_its_secret_on_hosts(make):
    scenarios.keeps_its_secret(make, "10.77.0.254")


def uses_the_current_placement_group(_):
    def trial():
        with make(2, cpus_per_worker=0.5, placement_timeout=30) as executor:
            return executor.run(scenarios.rank), len(ray.util.placement_group_table())

    group = ray.util.placement_group([{"CPU": 2}])
    groups = len(ray.util.placement_group_table())
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    assert ray.get(ray.remote(trial).options(scheduling_strategy=inside).remote()) == ([0, 1], groups)
    ray.util.remove_placement_group(group)


def refuses_fixed_and_elastic_together(_):
    with raises(ValueError, "min_workers excludes"):
        RayExecutor(num_workers=2, min_workers=1)
    with raises(ValueError, "need min_workers"):
        RayExecutor(num_workers=2, max_workers=3)


def fills_the_cluster_and_shares_out_gpus(_):
    def where():
        return socket.gethostname(), *variables("CUDA_VISIBLE_DEVICES")

    with RayExecutor(min_workers=4, use_gpu=True) as executor:
        seen = executor.run(where)
    assert sorted(seen) == [(host, gpu) for host in ("head", "host1") for gpu in "01"], seen


def grows_when_resources_come(_):
    def wait_for_company():
        Path("alone").touch()
        while os.environ["HVDSHIM_SIZE"] == "1":
            time.sleep(1)
        return scenarios.rank(), losses.restarts()

    rival = ray.util.placement_group([{"CPU": 2, "node:10.77.0.1": 0.01}])
    assert rival.wait(60)
    with make_elastic(1, None, settings={"elastic.change_timeout": "1s"}) as executor:
        future = executor.run_remote(wait_for_company)
        assert not processes.until_empty(lambda: not Path("alone").exists())
        ray.util.remove_placement_group(rival)
        assert future.result() == [(0, 1), (1, 1)]


def lose_host1():
    """Its raylet is the parent of the task, and Ray starts no other."""
    if scenarios.rank():
        os.kill(next(processes.ancestors(processes.task_above(os.getpid()))), signal.SIGKILL)
    time.sleep(987)


def goes_on_without_a_node(_):
    with make_elastic(1, 2) as executor:
        seen = executor.run(lambda: socket.gethostname() if losses.restarts() else lose_host1())
    assert seen == ["head"], seen


def gives_up_without_a_node(_):
    with make_elastic(2, 2, elastic_timeout=2) as executor:
        with raises(JobError, "needs 2 slots (min_np)", "no more have come") as caught:
            executor.run(lose_host1)
        assert caught[0].status
