"""Holding signals back until a safe point, and acting on them on all ranks together."""

import signal
import threading
from typing import Any

from lsamplers import ranks
from lsamplers.trainer import internals

_REQUEUE, _TERMINATE, _INTERRUPT = 1, 2, 3  # the highest wins


class Signals:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.raised = False  # all ranks are leaving together
        self._handlers: dict[int, tuple[int, Any]] = {}  # by kind: the signal, and the handler that we stand in for
        self._received: set[int] = set()
        self._agreed = 0
        self._interrupted = False

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = {_TERMINATE: signal.SIGTERM, _INTERRUPT: signal.SIGINT}
        environment = getattr(self.trainer.strategy, "cluster_environment", None)
        requeue = getattr(environment, "requeue_signal", None) or getattr(signal, "SIGUSR1", None)
        if requeue is not None and internals.is_lightnings_handler(signal.getsignal(requeue)):
            numbers[_REQUEUE] = requeue
        for kind, number in numbers.items():
            if callable(handler := signal.getsignal(number)):
                self._handlers[kind] = number, handler
                signal.signal(number, self._receive)

    def uninstall(self) -> None:
        """For a run that ended well. After an exception we go on holding signals, until Lightning has saved."""
        for number, handler in self._handlers.values():
            signal.signal(number, handler)
        self._handlers = {}

    def _receive(self, number: int, frame: Any) -> None:
        kind = next(kind for kind, (each, _) in sorted(self._handlers.items()) if each == number)
        if kind == _INTERRUPT:
            if self._interrupted:
                self._handlers[kind][1](number, frame)
            self._interrupted = True
        self._received.add(kind)

    def poll(self) -> None:
        """A collective: find out whether any rank was signalled."""
        self._agreed = ranks.largest(max(self._received, default=0))
        if self._agreed == _TERMINATE:
            internals.set_received_sigterm(self.trainer)

    def poll_if_alone(self) -> None:
        if self._received and ranks.process_count() == 1:
            self.poll()

    def act(self) -> None:
        kind, self._agreed = self._agreed, 0
        if not kind:
            return
        # SLURM follows its requeue signal with SIGTERM, and a slow step can see both.
        if kind == _TERMINATE and ranks.largest(_REQUEUE in self._received):
            self._pass_on(_REQUEUE)
        self._pass_on(kind)

    def _pass_on(self, kind: int) -> None:
        self._received.discard(kind)
        number, handler = self._handlers.get(kind, (0, None))
        self.raised = True
        if kind == _TERMINATE:
            for users in internals.users_handlers(handler):
                users(number, None)
            raise internals.lightning_module(self.trainer, "utilities.exceptions").SIGTERMException
        if handler is not None:
            handler(number, None)
        elif kind == _INTERRUPT:
            raise KeyboardInterrupt
        self.raised = self._interrupted = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handlers": {}}
