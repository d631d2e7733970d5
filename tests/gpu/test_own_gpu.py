"""Which GPU each rank gets, on the mock of the driver."""

import sys
from pathlib import Path

import pytest
from conftest import BUILD
from gpu.checks.machine import Machine
from ranks import OLDEST, installed

MOCKS = BUILD / "tests/mocks"
PROGRAM = [sys.executable, "-S", Path(__file__).with_name("own_gpu_program.py")]
VARIABLE = "CUDA_VISIBLE_DEVICES"
NONE = [[], [], []]


@pytest.fixture
def machine(monkeypatch):
    installed(MOCKS / "libcuda.so.1")
    monkeypatch.delenv(VARIABLE, raising=False)
    return Machine(BUILD, 8, mocks=MOCKS, timeout=120)


def seen(machine, *statements, wrapper=(), **settings):
    """For each statement, the GPUs that each of three ranks finds after it."""
    results = machine.distribute(3, *wrapper, *PROGRAM, *statements, **{"MOCK_GPUS": 6, **settings}).results
    return {statement: [result[statement] for result in results] for statement in statements}


def each(*gpus):
    return [[gpu] for gpu in gpus]


def sets(value):
    return f"os.environ['{VARIABLE}'] = '{value}'"


def uuid(kind, gpu):
    return f"{kind}-3{gpu}2d3000"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, each(0, 1, 2)),
        ({"MOCK_GPUS": 2}, each(0, 1, 0)),
        ({"MOCK_GPUS": 0}, NONE),
        ({VARIABLE: f"5, 3,{uuid('GPU', 1)}"}, each(5, 3, 1)),
        ({VARIABLE: "4,2,7,1"}, each(4, 2, 4)),
        ({VARIABLE: "4,-1,1"}, each(4, 4, 4)),
        ({VARIABLE: "7,1,2"}, NONE),
        ({VARIABLE: ""}, NONE),
        ({VARIABLE: "-1,1,2"}, NONE),
        ({VARIABLE: "1,1,2"}, each(1, 1, 2)),
        ({"MOCK_MIG": 1}, each(0, 0, 0)),
        ({"MOCK_MIG": 1, VARIABLE: ",".join(uuid("MIG", gpu) for gpu in (4, 2, 3))}, each(4, 2, 3)),
    ],
    ids=str,
)
def test_ranks_share_the_gpus_that_the_driver_finds(machine, settings, expected):
    assert seen(machine, "pass", **settings) == {"pass": expected}


def test_a_mig_instance_is_named_by_its_uuid(machine):
    results = machine.distribute(2, *PROGRAM, MOCK_GPUS=2, MOCK_MIG=1).results
    assert results == [{"variable": uuid("MIG", 0) + "-0000-0000-0000-000000000000"}] * 2


def test_a_driver_that_hangs_or_crashes_does_not_stop_the_job(machine):
    outcome = machine.distribute(2, *PROGRAM, MOCK_DRIVER="hangs", _HVDSHIM_DRIVER_LIMIT_MS=100)
    assert outcome.results == [{"variable": "0"}] * 2 and "does not say how many GPUs" in outcome.err
    outcome = machine.distribute(2, *PROGRAM, MOCK_DRIVER="crashes", **{VARIABLE: "3,4"})
    assert outcome.results == [{"variable": "3"}, {"variable": "4"}]


def test_a_program_that_sets_the_variable(machine):
    expected = {
        sets("0"): each(0, 1, 2),
        sets("1"): each(0, 1, 2),
        sets("4,5"): each(0, 1, 2),
        sets("5,4,3,2"): each(5, 4, 3),
        sets("5,4,-1,3"): each(0, 1, 2),
        sets(""): NONE,
        sets("-1"): NONE,
        sets("none"): NONE,
        sets("6"): NONE,
        f"{sets('')}; {sets('0')}": each(0, 1, 2),
        f"os.unsetenv('{VARIABLE}')": each(0, 1, 2),
        f"libc.setenv(b'{VARIABLE}', b'0', 1)": each(0, 1, 2),
        f"libc.putenv(ctypes.c_void_p(libc.strdup(b'{VARIABLE}=3,4,5')))": each(3, 4, 5),
    }
    assert seen(machine, *expected) == expected


def test_a_program_stays_on_the_gpus_of_the_job(machine):
    expected = {sets("0"): each(3, 4, 5), sets("0,1,2"): each(3, 4, 5), sets("5,0,4,3"): each(5, 4, 3)}
    assert seen(machine, *expected, **{VARIABLE: "3,4,5"}) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"export {VARIABLE}=1", each(0, 1, 2)),
        (f"export {VARIABLE}=2,3,4", each(2, 3, 4)),
        (f"export {VARIABLE}=", NONE),
        (f"unset {VARIABLE}", each(0, 1, 2)),
    ],
    ids=str,
)
def test_a_wrapper_that_sets_the_variable(machine, line, expected):
    assert seen(machine, "pass", wrapper=["bash", "-c", f'{line}; "$@"; true', "-"]) == {"pass": expected}


def test_replicas_that_wait_for_each_other_stop_the_job(machine):
    program = installed(OLDEST), Path(__file__).with_name("several_gpus.py"), "replicas_that_wait"
    outcome = machine.distribute(2, *program, TWO_GPUS="1,0", MOCK_GPUS=2, ok=False)
    assert "cannot wait for each other" in outcome.err, outcome.err
