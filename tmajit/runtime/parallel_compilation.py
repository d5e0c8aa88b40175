"""Compiles many kernels at once, in worker processes or on any `concurrent.futures.Executor`.

Tracing stays in the caller. Workers get printed IR and return JSON, so nothing of the user's has to be pickled.
"""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress

from tmajit.ir.errors import ArgumentError, CompileError, Error, Location
from tmajit.ir.hardware.targets import target_named
from tmajit.ir.program import Program
from tmajit.ir.schedule import Schedule
from tmajit.ir.text.parser import parse_kernel
from tmajit.ir.text.printer import print_kernel
from tmajit.runtime.built import Built
from tmajit.runtime.cache import program_json
from tmajit.runtime.cache.jobs import Job, compiler_digest
from tmajit.runtime.kernel import Kernel
from tmajit.runtime.launch.dispatch import RunTimeValue

Outcome = Program | CompileError

_MAX_WORKERS = 16
_JOBS_PER_WORKER = 2  # fewer do not repay a process's start
_WORKER = "from tmajit.runtime.parallel_compilation import serve; serve()"


def compile_many(
    requests: Iterable[tuple[Kernel, Sequence[RunTimeValue], Mapping[str, object]]], *, executor: Executor | None = None
) -> list[Built]:
    """`[kernel.compile(*args, **options) for kernel, args, options in requests]`, in parallel.

    `executor` runs the compiler; by default up to 16 worker processes do.
    """
    checked = []
    for request in requests:
        if not (isinstance(request, tuple | list) and len(request) == 3 and isinstance(request[0], Kernel)):
            raise ArgumentError(f"a request is (kernel, args, options), got {request!r}", fix="pass such triples")
        kernel, args, options = request
        call, target = kernel._compile_request(tuple(args), dict(options))
        variant = kernel._variant(call)
        checked.append((call, variant, variant.jobs(target, call.schedule)))
    results = []
    outcomes = run_job_lists([jobs for _, _, jobs in checked], executor)
    for (call, variant, jobs), programs in zip(checked, outcomes, strict=True):
        if isinstance(programs, CompileError):
            raise programs
        variant.adopt(call.machine, call.schedule, programs)
        results.append(Built(call, variant.traced, jobs, programs))
    return results


def run_job_lists(
    lists: Sequence[Sequence[Job]], executor: Executor | None, progress: Callable[[int, int], None] | None = None
) -> list[list[Program] | CompileError]:
    """For each list, its programs or its first error."""
    outcomes = iter(run_jobs([job for jobs in lists for job in jobs], executor, progress))
    results: list[list[Program] | CompileError] = []
    for jobs in lists:
        own = [next(outcomes) for _ in jobs]
        errors = [each for each in own if isinstance(each, CompileError)]
        results.append(errors[0] if errors else [each for each in own if isinstance(each, Program)])
    return results


def run_jobs(
    jobs: Sequence[Job], executor: Executor | None, progress: Callable[[int, int], None] | None = None
) -> list[Outcome]:
    """What is not in the cache is compiled once, and then cached."""
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(f"executor is a concurrent.futures.Executor, got {executor!r}", fix="pass one, or None")
    distinct = {job.key: job for job in jobs}
    outcomes: dict[str, Outcome] = {key: program for key, job in distinct.items() if (program := job.cached())}
    missing = [job for key, job in distinct.items() if key not in outcomes]
    for job, outcome in _compile_all(missing, executor):
        if isinstance(outcome, Program):
            job.remember(outcome)
        outcomes[job.key] = outcome
        if progress:
            progress(len(outcomes), len(distinct))
    return [outcomes[job.key] for job in jobs]


def _compile_all(jobs: Sequence[Job], executor: Executor | None) -> Iterator[tuple[Job, Outcome]]:
    workers = min(len(jobs) // _JOBS_PER_WORKER, _usable_cores(), _MAX_WORKERS)
    if executor is not None:
        yield from _collect({executor.submit(answer, _request(job)): job for job in jobs})
    elif workers > 1 and sys.executable and not getattr(sys, "frozen", False):
        with _worker_processes(workers) as submit:
            yield from _collect({submit(_request(job)): job for job in jobs})
    else:
        for job in jobs:
            try:
                yield job, job.compile().program
            except CompileError as error:
                yield job, error


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _collect(futures: dict[Future[str], Job]) -> Iterator[tuple[Job, Outcome]]:
    try:
        for future in as_completed(futures):
            yield futures[future], _outcome(future.result())
    finally:
        for future in futures:
            future.cancel()


def _request(job: Job) -> str:
    schedule = dataclasses.asdict(job.schedule)
    return json.dumps([compiler_digest(), print_kernel(job.kernel), job.target.name, schedule])


def answer(request: str) -> str:
    """What a worker runs."""
    digest, text, target, schedule = json.loads(request)
    if digest != compiler_digest():
        return json.dumps({"other_compiler": True})
    try:
        program = Job(parse_kernel(text), target_named(target), Schedule(**schedule)).compile().program
    except CompileError as error:
        return json.dumps({"error": [error.rule, error.fix, error.loc and (error.loc.file, error.loc.line)]})
    return json.dumps({"program": program_json.to_json(program)})


def _outcome(reply: str) -> Outcome:
    content = json.loads(reply)
    if "other_compiler" in content:
        raise Error("a worker has another version of tmajit or llvmlite", fix="install the same ones everywhere")
    if "error" in content:
        rule, fix, place = content["error"]
        return CompileError(rule, fix=fix, loc=place and Location(*place))
    return program_json.from_json(content["program"])


def serve() -> None:
    """A worker process: one request per line in, one reply per line out."""
    replies, sys.stdout = sys.stdout, sys.stderr
    with suppress(KeyboardInterrupt, BrokenPipeError):
        for request in sys.stdin:
            print(answer(request), file=replies, flush=True)


@contextmanager
def _worker_processes(count: int) -> Iterator[Callable[[str], Future[str]]]:
    """Not multiprocessing: its fork breaks CUDA's threads, and its spawn runs the user's script again."""
    processes: dict[int, subprocess.Popen[str]] = {}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}

    def ask(request: str) -> str:
        thread = threading.get_ident()
        if thread not in processes:
            pipe = subprocess.PIPE
            command = [sys.executable, "-P", "-c", _WORKER]
            processes[thread] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        process = processes[thread]
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(request, file=process.stdin, flush=True)
        reply = process.stdout.readline()
        if reply.endswith("\n"):
            return reply
        _stop(processes.pop(thread))
        rule = f"the compiler's process ended with status {process.returncode}"
        return json.dumps({"error": [rule, "compile this kernel alone to see why", None]})

    threads = ThreadPoolExecutor(count)
    try:
        yield lambda request: threads.submit(ask, request)
    finally:
        threads.shutdown(cancel_futures=True)
        for process in processes.values():
            _stop(process)


def _stop(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:  # leaving it closes the pipes and waits
        process.kill()
