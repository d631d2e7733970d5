"""Says which GPU the driver gives this process, after each of the statements on the command line."""

import ctypes
import json
import os
import sys
from pathlib import Path

libc = ctypes.CDLL("libc.so.6")
libc.strdup.restype = ctypes.c_void_p


def gpus():
    """The mock's UUIDs begin with the GPU's number on the host."""
    driver, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [driver.cuDeviceGetUuid_v2(uuid, ordinal) or int(uuid.raw[:1]) for ordinal in range(count.value)]


def after(statement):
    """In a child, because the driver starts only once."""
    reading, writing = os.pipe()
    if not os.fork():
        exec(statement)
        os.write(writing, json.dumps(gpus()).encode())
        os._exit(0)
    os.close(writing)
    os.wait()
    return json.loads(os.read(reading, 1000))


assert "libcuda" not in Path("/proc/self/maps").read_text(), "the rank has loaded the driver"
results = {statement: after(statement) for statement in sys.argv[1:]}
results["variable"] = os.environ.get("CUDA_VISIBLE_DEVICES")
Path(f"results/{os.environ['HVDSHIM_RANK']}.json").write_text(json.dumps(results))
