"""Executors on Spark, and the scenarios that only Spark has."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import hvdshim.spark
import pyspark
from scenarios import rank, variables

make = make_on_hosts = hvdshim.spark.SparkExecutor


def make_elastic(least, most, **options):
    return make(min_num_proc=least, max_num_proc=most, **options)


def start_cluster():
    """The driver's host and host1, each with one task slot, and a GPU that is only a name."""
    home, master = Path(pyspark.__file__).parent, "spark://10.77.0.254:7077"
    Path("gpus.json").write_text(
        '[{"id":{"componentName":"spark.worker","resourceName":"gpu"},"addresses":["5"]}]'
    )
    options = f"-Dspark.worker.resource.gpu.amount=1 -Dspark.worker.resourcesFile={Path.cwd()}/gpus.json"
    daemon = ["env", f"SPARK_HOME={home}", f"SPARK_WORKER_OPTS={options}"]
    # The daemons' status pages have no switch, so they stay on their namespace's loopback.
    daemon += ["SPARK_LOCAL_IP=127.0.0.1", f"JAVA_TOOL_OPTIONS={os.environ['JAVA_TOOL_OPTIONS']}"]
    daemon += [f"{home}/bin/spark-class"]
    worker = [*daemon, "org.apache.spark.deploy.worker.Worker", "-c", "1", "-m", "1g", "-d", os.getcwd()]
    subprocess.Popen([*daemon, "org.apache.spark.deploy.master.Master", "-h", "10.77.0.254"])
    subprocess.Popen([*worker, "-h", "10.77.0.254", master])
    subprocess.Popen(["/run/testhosts", "--enter", "host1", shlex.join([*worker, "-h", "10.77.0.1", master])])
    os.environ["PYSPARK_PYTHON"] = sys.executable
    conf = {
        "spark.master": master,
        "spark.driver.host": "10.77.0.254",
        "spark.ui.enabled": "false",
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
        "spark.executorEnv.PYTHONPATH": os.environ["PYTHONPATH"],
        "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "2s",
    }
    pyspark.SparkContext(conf=pyspark.SparkConf().setAll(list(conf.items())))


def runs_in_one_call(_):
    assert hvdshim.spark.run(lambda a, b: a * rank() + b, (10,), {"b": 1}, num_proc=2) == [1, 11]
    hvdshim.spark.run_command(["sh", "-c", "echo $HVDSHIM_SIZE >size"])
    context = pyspark.SparkContext.getOrCreate()
    assert int(Path("size").read_text()) == context.defaultParallelism
    assert context.uiWebUrl is None


def shares_out_hosts_and_gpus(make):
    with make(2) as executor:
        seen = executor.run(lambda: (socket.gethostname(), *variables("CUDA_VISIBLE_DEVICES")))
    assert seen == [("head", "5"), ("host1", "5")], seen


def cancels_the_tasks_that_still_wait(_):
    """Left waiting, they would start once the others have ended, and fail for want of the driver."""
    context = pyspark.SparkContext.getOrCreate()

    def failed():
        stages = map(context.statusTracker().getStageInfo, range(100))
        return sum(stage.numFailedTasks for stage in stages if stage)

    before, slots = failed(), context.defaultParallelism
    assert hvdshim.spark.run_elastic(rank, num_proc=slots, max_num_proc=slots + 2) == list(range(slots))
    context.parallelize(range(slots), slots).barrier().mapPartitions(list).collect()  # waits for every slot
    assert failed() == before


def runs_elastically_in_one_call(_):
    assert hvdshim.spark.run_elastic(variables, ["HVDSHIM_RESTARTS"], num_proc=2) == [["0"], ["0"]]
