"""Runs small training jobs concurrently, and prints one JSON line for each when it has exited.

    python scenarios.py ROOT SCENARIO...

Each job's ranks are forked after torch is imported, and write under ROOT/SCENARIO.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import resource
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # optimizers import it lazily, which would repeat in every job
import torch.distributed as dist
import torch.utils.checkpoint
from simulated_device import install_device

STALL_SECONDS = 15
STALL_STEP = 10
SCENARIOS: dict[str, tuple[Callable[[], None], int]] = {}
rank = 0


def scenario(rank_count: int = 1) -> Callable[[Callable[[], None]], None]:
    def register(function: Callable[[], None]) -> None:
        SCENARIOS[function.__name__] = (function, rank_count)

    return register


def get_probe_directory() -> str:
    return os.environ["MONITORD_PROBE_DIR"]


def get_recorder() -> Any:
    return sys.modules["monitord_probe.hooks"].recorder


def train(
    on_step: Callable[[int], object] = lambda _: None,
    step_count: int = 20,
    step_seconds: float = 0.02,
    **loader_options: Any,
) -> None:
    model = torch.nn.Linear(4, 4)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader_options.setdefault("dataset", torch.ones(step_count, 4))
    for step, batch in enumerate(torch.utils.data.DataLoader(**loader_options)):
        on_step(step)
        loss = model(batch).sum()
        time.sleep(step_seconds)
        loss.backward()
        optimizer.step()


def train_with_event(event: Callable[[], object], event_rank: int = 0, **options: Any) -> None:
    train(lambda step: step == STALL_STEP and rank == event_rank and event(), **options)


def find_writer_pid() -> int:
    with open(f"/proc/self/task/{os.getpid()}/children") as children:
        return int(children.read())


def request_window(first_step: int) -> None:
    """Requests a window as `monitord profile` does, and waits until the writer has started."""
    control = os.path.join(get_probe_directory(), "control")
    while not os.path.isdir(control):
        time.sleep(0.05)
    with open(os.path.join(control, "request"), "w") as file:
        json.dump({"id": "test", "first_step": first_step, "step_count": 10, "manual": True}, file)


@scenario()
def full_disk() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    train()


@scenario()
def unwritable_directory() -> None:
    open(os.path.dirname(get_probe_directory()), "x").close()
    train()


@scenario()
def deleted_directory() -> None:
    def delete_directory() -> None:
        while not os.path.isdir(get_probe_directory()):
            time.sleep(0.05)
        shutil.rmtree(os.path.dirname(get_probe_directory()), ignore_errors=True)

    train_with_event(delete_directory)


@scenario()
def blocked_directory() -> None:
    """The writer blocks forever in opening a FIFO, as it would on an unresponsive file server."""
    os.makedirs(os.path.join(get_probe_directory(), "control"))
    os.mkfifo(os.path.join(get_probe_directory(), "control", "request"))
    train(step_count=3000, step_seconds=0)
    os.kill(find_writer_pid(), signal.SIGKILL)


@scenario()
def killed_writer() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    train_with_event(lambda: os.kill(find_writer_pid(), signal.SIGKILL))


@scenario()
def internal_error() -> None:
    train_with_event(lambda: setattr(get_recorder(), "phases", None))


@scenario()
def signal_handler_exception() -> None:
    """An exception from the job's signal handler must reach it from within the probe or a collection."""

    def raise_timeout(*_: object) -> None:
        raise TimeoutError

    def interrupt_repeatedly() -> None:
        signal.signal(signal.SIGALRM, raise_timeout)
        gc.set_threshold(1)
        for _ in range(200):
            with contextlib.suppress(TimeoutError):
                deadline = time.monotonic() + 5
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while time.monotonic() < deadline:
                    torch.nn.Module().eval()
                raise AssertionError("the handler's exception was lost")
        gc.set_threshold(700)

    train_with_event(interrupt_repeatedly)


@scenario()
def own_profiler() -> None:
    """The job starts its profiler while the probe's window is open."""
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    profiler = torch.profiler.profile()
    has_started = False

    def on_step(step: int) -> None:
        nonlocal has_started
        if step == 1:
            request_window(3)
        if torch.autograd._profiler_enabled() and not has_started:
            profiler.start()
            has_started = True

    train(on_step, step_count=40, step_seconds=0.05)
    profiler.stop()
    assert any(event.key == "aten::addmm" and event.count > 10 for event in profiler.key_averages())


def train_until_profiled(event: Callable[[], object]) -> None:
    """Calls event in the first step of a window."""
    events = [event]

    def on_step(step: int) -> None:
        if step == 1:
            request_window(3)
        if events and torch.autograd._profiler_enabled():
            events.pop()()

    train(on_step, step_count=40, step_seconds=0.05)
    assert not events, "no window was opened"


@scenario()
def evaluation_in_window() -> None:
    """The profiler's memory must not grow during an evaluation, which may take hours."""

    def run_evaluation() -> None:
        torch.nn.Linear(4, 4).eval()
        assert not torch.autograd._profiler_enabled()

    train_until_profiled(run_evaluation)


@scenario()
def inference_in_window() -> None:
    """A window must end although the job calls none of the probe's hooks again."""

    def run_inference() -> None:
        get_recorder().window.deadline_ns = 0
        while torch.autograd._profiler_enabled():
            time.sleep(torch.tensor(0.01).item())

    train_until_profiled(run_inference)


@scenario()
def fork_in_window() -> None:
    """A loader worker that is forked during a window must not record its operators."""

    def run_worker() -> None:
        if (pid := os.fork()) == 0:
            tensor = torch.ones(1).neg_()
            initial_kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            for _ in range(100_000):
                tensor.neg_()
            os._exit(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kibibytes > 8 << 10)
        assert os.waitpid(pid, 0)[1] == 0, "the worker's memory grew"

    train_until_profiled(run_worker)


@scenario(2)
def reentrant_checkpoint() -> None:
    """The last gradient, and so the wait for rank 1, is in the checkpoint's nested backward pass."""

    class Checkpointed(torch.nn.Linear):  # type: ignore[misc]
        def forward(self, batch: Any) -> Any:
            return torch.utils.checkpoint.checkpoint(super().forward, batch, use_reentrant=True)

    model = torch.nn.parallel.DistributedDataParallel(Checkpointed(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(10):
        loss = model(torch.ones(4, requires_grad=True)).sum()
        time.sleep(0.2 * rank)
        loss.backward()
        optimizer.step()


@scenario()
def windows_disabled() -> None:
    os.environ["MONITORD_PROBE_WINDOWS"] = "0"
    train(lambda step: request_window(3) if step == 1 else None, step_count=40, step_seconds=0.05)


@scenario()
def loader_workers() -> None:
    train(step_count=5, num_workers=2)
    train(step_count=5, num_workers=2)  # these workers are forked from a process that has a writer


@scenario()
def no_training() -> None:
    for batch in torch.utils.data.DataLoader(torch.ones(3, 4)):
        torch.nn.Linear(4, 4).eval()(batch)


@scenario()
def several_optimizers() -> None:
    """Each of 10 steps has 3 microbatches, and 2 optimizers of which one calls its base class."""

    class Subclass(torch.optim.SGD):  # type: ignore[misc]
        def step(self, closure: Any = None) -> None:
            super().step(closure)

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizers = [Subclass(layers[0].parameters()), torch.optim.SGD(layers[1].parameters())]
    for _ in range(10):
        for _ in range(3):
            layers(torch.ones(4)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


@scenario()
def no_optimizer() -> None:
    weight = torch.ones(4, requires_grad=True)
    for _ in range(10):
        weight.square().sum().backward()
        weight.data -= 0.1 * weight.grad


@scenario()
def store_subclass() -> None:
    """pybind11 dispatches a virtual method back to the Python subclass unless it recognizes the caller."""

    class Store(dist.Store):  # type: ignore[misc]
        def get(self, key: str) -> Any:
            return super().get(key)

    def call_base_method() -> None:
        try:
            Store().get("key")
        except RecursionError:
            raise
        except RuntimeError:  # the base method is pure virtual
            pass

    train_with_event(call_base_method)


@scenario()
def suspended() -> None:
    """The process is stopped for longer than a stall while it runs Python code."""

    def suspend() -> None:
        if (pid := os.fork()) == 0:
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(9)
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(0)
        while os.waitpid(pid, os.WNOHANG)[0] == 0:
            json.loads(json.dumps([[0]], indent=1))

    train_with_event(suspend)


@scenario()
def bounded_output() -> None:
    """Rotation bounds one process's files, and a restart loop does not accumulate them."""
    output: Any = importlib.import_module("monitord_probe.output")
    output.MAX_FILE_BYTES = 1000
    directory = os.path.join(get_probe_directory(), "files")
    for start_seconds in range(20):
        header = {"kind": "header", "rank": 0, "host": "node.cluster", "pid": 1, "start_ns": start_seconds * 10**9}
        files = output.Output(directory, header)
        for step in range(500):
            files.write_records([{"kind": "step", "step": step}])
            if step % 50 == 0:
                files.store_window(__file__, step)
        files.remove_earlier_output()
        files.close_file()
    names = [name for name in os.listdir(directory) if name != "control"]
    assert len(names) == (output.MAX_EARLIER_PROCESSES + 1) * (output.MAX_FILES + output.MAX_WINDOWS), names
    with open(files.paths[0]) as file:
        assert json.loads(file.readline()) == header


@scenario()
def window_budget() -> None:
    """Windows of 2 s are requested every second, for three hours."""
    second = 10**9
    for is_manual in (False, True):
        budget = importlib.import_module("monitord_probe.window").WindowBudget(0)
        times = []
        for now in range(3 * 3600):
            if budget.allows_window(now * second, is_manual):
                budget.add_cost(now * second, 2 * second)
                times.append(now)
        assert times[:2] == [0, 1 if is_manual else 400], times
        assert max(sum(start <= other < start + 3600 for other in times[1:]) for start in times) == 9, times


@scenario(2)
def until_profiled() -> None:
    should_stop = torch.zeros(1)
    while not should_stop:
        train(step_count=5, step_seconds=0.05)
        should_stop += os.path.exists(os.path.join(sys.argv[1], "stop"))
        dist.all_reduce(should_stop)


@scenario()
def after_training() -> None:
    train()
    time.sleep(STALL_SECONDS)


def read_shard() -> None:
    time.sleep(STALL_SECONDS)


def decode_sample() -> None:
    """Holds the GIL in a system call, which a signal would interrupt."""
    assert ctypes.PyDLL(None).sleep(STALL_SECONDS) == 0


class SlowState:
    def __getstate__(self) -> object:
        time.sleep(STALL_SECONDS)
        return {}


def evaluate() -> None:
    time.sleep(STALL_SECONDS)


@scenario(3)
def hang() -> None:
    train_with_event(read_shard, 1)


@scenario()
def hang_alone() -> None:
    train_with_event(read_shard)


@scenario(3)
def hang_with_gil() -> None:
    train_with_event(decode_sample, 2)


@scenario(2)
def checkpoint() -> None:
    train_with_event(lambda: torch.save(SlowState(), os.devnull))


@scenario(2)
def evaluation() -> None:
    train_with_event(evaluate)


@scenario(3)
def exception() -> None:
    train_with_event(lambda: {"token": 0}["secret text"], 1)


@scenario(3)
def killed() -> None:
    train_with_event(lambda: os.kill(os.getpid(), signal.SIGKILL), 2)


@scenario()
def loader_stall() -> None:
    train(collate_fn=lambda samples: time.sleep(0.1) or torch.stack(samples))  # type: ignore[func-returns-value]


class SlowFinalizer:
    def __init__(self) -> None:
        self.cycle = self

    def __del__(self) -> None:
        time.sleep(0.1)


@scenario()
def gc_stall() -> None:
    train(lambda _: SlowFinalizer() and gc.collect())


@scenario(3)
def slow_operator() -> None:
    library = torch.library.Library("scenario", "DEF")
    library.define("attention(float seconds) -> ()")
    library.impl("attention", time.sleep, "CompositeExplicitAutograd")
    train(lambda step: torch.ops.scenario.attention(0.3 if rank == 1 and step >= 15 else 0.1), step_count=35)


def train_on_device(kernel_delay: float = 0, host_delay: float = 0, last_slow_step: int = 99) -> None:
    """Rank 1's forward pass is delayed from STALL_STEP to last_slow_step."""
    stream = install_device()
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(2 * STALL_STEP):
        is_slow = rank == 1 and STALL_STEP <= step <= last_slow_step
        time.sleep(host_delay * is_slow)
        stream.launch_kernel(0.2 + kernel_delay * is_slow)
        model(torch.ones(4)).sum().backward()
        stream.wait_for_peers()
        optimizer.step()
        stream.synchronize()


@scenario(3)
def slow_device() -> None:
    train_on_device(kernel_delay=0.4)


@scenario(3)
def slow_host() -> None:
    train_on_device(host_delay=0.4)


@scenario(3)
def stuck_kernel() -> None:
    train_on_device(kernel_delay=STALL_SECONDS, last_slow_step=STALL_STEP)


def start_job(root: str, name: str) -> Callable[[], None] | None:
    """Forks the ranks. In a rank it returns the scenario, and in the parent None."""
    global rank
    function, rank_count = SCENARIOS[name]
    reader, writer = os.pipe()
    pids = []
    for rank in range(rank_count):
        if (pid := os.fork()) == 0:
            os.dup2(writer, 2)
            os.environ["MONITORD_PROBE_DIR"] = os.path.join(root, name, "monitord-probe")
            if rank_count > 1:
                store = f"file://{root}/.{name}.store"
                dist.init_process_group("gloo", init_method=store, rank=rank, world_size=rank_count)
            return function
        pids.append(pid)
    os.close(writer)
    jobs.append((name, pids, reader))
    return None


def report_job(name: str, pids: list[int], reader: int) -> None:
    with open(reader) as pipe:
        stderr = pipe.read()
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    os.write(1, json.dumps({"name": name, "statuses": statuses, "stderr": stderr}).encode() + b"\n")


jobs: list[tuple[str, list[int], int]] = []
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.set_num_threads(1)
gc.freeze()
if run_scenario := next(filter(None, (start_job(sys.argv[1], name) for name in sys.argv[2:])), None):
    run_scenario()
    if dist.is_initialized():
        dist.destroy_process_group()
else:
    for job in jobs:
        threading.Thread(target=report_job, args=job).start()
