"""Stands between a real job and our hooks: none of our errors reaches the job, nor our code its compiler."""

from __future__ import annotations

import functools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_compiling

from shardgate_compat.patches import Patch, Patcher, Wrapper, around, when_imported
from shardgate_compat.protocol.verdict import Unchecked


class Shield(Patcher):
    def __init__(self, on_missing: Callable[[Patch], None], on_error: Callable[[Exception], None]) -> None:
        super().__init__(on_missing)
        self._on_error = on_error
        #: Whether this step is recorded, and whether any will be again.
        self.is_on = self.is_alive = True
        #: From the start of a span until it is written. To read the clock is a system call.
        self.is_timed = True
        self._seconds, self._thread = 0.0, threading.local()
        when_imported("torch._dynamo.eval_frame", self.hook(_hide_entries))

    def around(self, owner: Any, name: str) -> Callable[[Wrapper], None]:
        def install(wrapper: Wrapper) -> None:
            runs_always = getattr(wrapper, "runs_always", False)

            @around(owner, name)
            def guarded(original: Any, *args: Any, **kwargs: Any) -> Any:
                # torch.compile must not read the flags, or it would compile again when they change.
                if is_compiling() or not (self.is_alive and (self.is_on or runs_always)):
                    return original(*args, **kwargs)
                compiler = set_eval_frame(None)
                was_ours = self._clock(is_ours=True)
                try:
                    return self._wrap(wrapper, original, args, kwargs, compiler)
                finally:
                    self._clock(is_ours=was_ours)
                    set_eval_frame(compiler)

        return install

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            if is_compiling() or not self.is_alive:
                return None
            compiler = set_eval_frame(None)
            was_ours = self._clock(is_ours=True)
            try:
                return function(*args)
            except Exception as error:
                self._fail(error)
                return None
            finally:
                self._clock(is_ours=was_ours)
                set_eval_frame(compiler)

        return guarded

    def take_seconds(self) -> float:
        """The CPU time in our code since the last call. It covers a GPU's, whose kernels are small."""
        self._clock(is_ours=True)
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _clock(self, *, is_ours: bool) -> bool:
        """Returns whether the code that ran until now was ours. Autograd has a thread for each GPU."""
        since = getattr(self._thread, "since", None)
        if since is None and not self.is_timed:
            return False
        now = time.thread_time()
        self._seconds += 0.0 if since is None else now - since
        self._thread.since = now if is_ours else None
        return since is not None

    def _wrap(self, wrapper: Wrapper, original: Any, args: Any, kwargs: Any, compiler: Any) -> Any:
        """Whatever `wrapper` does, `original` runs once, and the job gets what that returns or raises."""
        # We might use up a generator of parameters, and then fail.
        args = [_reusable(value) for value in args]
        kwargs = {key: _reusable(value) for key, value in kwargs.items()}
        returned, raised = [], []

        @functools.wraps(original)
        def theirs(*args: Any, **kwargs: Any) -> Any:
            self._clock(is_ours=False)
            set_eval_frame(compiler)
            try:
                returned.append(original(*args, **kwargs))
            except Exception:
                raised.append(True)
                raise
            finally:
                set_eval_frame(None)
                self._clock(is_ours=True)
            return returned[0]

        try:
            if torch.cuda._initialized and torch.cuda.is_current_stream_capturing():
                raise Unchecked("The job captures its step in a CUDA graph.")
            return wrapper(theirs, *args, **kwargs)
        except Exception as error:
            if raised:
                raise
            self._fail(error)
        return returned[0] if returned else theirs(*args, **kwargs)

    def _fail(self, error: Exception) -> None:
        self._on_error(error)
        # The job's handler of a signal may raise while our code runs.
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error


def _hide_entries(eval_frame: Any) -> None:
    """After a graph break, torch.compile would compile the functions by which the job enters ours."""
    codes = [around.__code__, Shield.around.__code__, Shield.hook.__code__]
    for code in codes:
        eval_frame.skip_code(code)
        codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value
