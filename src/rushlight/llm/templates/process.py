"""The caller's end of the worker. One serves every model, and ends when this process does."""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from rushlight.errors import ExecutionError, FormatError, InputError
from rushlight.llm.templates.request import STOPPED, Request


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._process: Any = None
        self._turn = threading.Lock()

    def ask(self, request: Request) -> dict[str, Any]:
        with self._turn:
            answer = self._exchange(request)
        if "error" in answer:
            kind = FormatError if answer["error"] == "FormatError" else InputError
            raise kind(answer["message"])
        return answer

    def _exchange(self, request: Request) -> dict[str, Any]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = _start()
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(pickle.dumps(request))
                self._process.stdin.flush()
            if line := self._process.stdout.readline():
                return json.loads(line)
            raise self._cause_of_death(request)
        except BaseException:  # After Ctrl-C, the next request would get this one's answer.
            self.stop()
            raise

    def _cause_of_death(self, request: Request) -> Exception:
        last_words = self._process.stderr.read().decode(errors="replace").strip()
        if (status := self._process.wait()) == -signal.SIGPROF:
            return FormatError(
                f"{STOPPED} after {request.most_seconds:g} seconds: "
                "it takes too many steps, or one that is too large"
            )
        last_line = last_words.rpartition("\n")[2]
        return ExecutionError(
            f"the process that runs chat templates ended with status {status}: {last_line}"
        )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # The terminal's Ctrl-C is for the caller.
        )
    except OSError as error:
        raise ExecutionError(f"cannot start Python to run the chat template: {error}") from None


worker = _Worker()
atexit.register(worker.stop)
os.register_at_fork(after_in_child=worker.forget)
