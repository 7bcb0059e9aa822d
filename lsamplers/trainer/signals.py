"""Holding signals back until a checkpoint would be exact, and acting on them on all ranks together."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lsamplers.loading.workers import outlast_signal
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, lightning_module
from lsamplers.trainer.heartbeat import FINISHED, Heartbeat

_REQUEUE, _INTERRUPT, _TERMINATE = range(3)  # acted on in this order: SLURM follows its requeue signal with SIGTERM


class Signals:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.raised = False  # all ranks are leaving together
        self._handlers: dict[int, tuple[int, Any]] = {}  # by kind: the signal, and the handler that we stand in for
        self._received, self._agreed, self._handled = [0, 0, 0], [0, 0, 0], [0, 0, 0]
        self._process = os.getpid()
        self.heartbeat = Heartbeat(self._received)

    def install(self) -> None:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        numbers: dict[int, int] = {_TERMINATE: signal.SIGTERM, _INTERRUPT: signal.SIGINT}
        environment = getattr(self.trainer.strategy, "cluster_environment", None)
        requeue = getattr(environment, "requeue_signal", None) or getattr(signal, "SIGUSR1", None)
        if requeue is not None and isinstance(signal.getsignal(requeue), names.composed_handlers(self._package())):
            numbers[_REQUEUE] = requeue
        for kind, number in numbers.items():
            if callable(handler := signal.getsignal(number)):
                self._handlers[kind] = number, handler
                signal.signal(number, self._receive)

    def uninstall(self) -> None:
        """For a run that ended well. After an exception we go on holding signals, until Lightning has saved."""
        self.act_now()
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.values():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a forked worker, of any loader
            outlast_signal(number, frame)
            return
        kind = next((kind for kind, (each, _) in self._handlers.items() if each == number), _TERMINATE)
        if kind == _INTERRUPT and self._received[kind] > self._handled[kind]:
            self._handlers[kind][1](number, frame)  # a second Ctrl-C
        self._received[kind] += 1

    def poll(self) -> None:
        """Find out from the last beat whether any rank was signalled."""
        if self.heartbeat.is_shared or self._received != self._handled:
            beat = self.heartbeat.read()
            if not beat.holds_signals:
                self._agreed = list(beat.signals)
            if self._agreed[_TERMINATE]:
                names.received_sigterm.set(self.trainer, True)

    def act(self) -> None:
        self.poll()
        if self._agreed != self._handled:
            for kind in (_REQUEUE, _INTERRUPT, _TERMINATE):
                # By count, so that a rank whose copy of a signal comes late does not ask for it again.
                if self._agreed[kind] > self._handled[kind]:
                    self._pass_on(kind)
                    self._handled[kind] = self._agreed[kind]

    def waiting_requeue(self) -> Callable[[], None] | None:
        """For a run that has failed before the safe point. Without us, this rank would have acted on it already."""
        if self.raised or self._received[_REQUEUE] <= self._handled[_REQUEUE]:
            return None
        number, handler = self._handlers[_REQUEUE]
        return partial(handler, number, None)

    def act_now(self) -> None:
        """Wait for the other ranks' latest."""
        self.heartbeat.send()
        self.act()

    def tick(self, stage: int = 0, hold: bool = False) -> None:
        """One turn of a loop whose length may differ by rank. Each stage of it ends with `wait_for_others`."""
        if self.heartbeat.is_shared:
            self.act()
        self.heartbeat.send(hold, stage=stage)
        if not self.heartbeat.is_shared:
            self.act()

    def wait_for_others(self, stage: int = FINISHED, hold: bool = False) -> None:
        """Keep beating until every rank has come to this stage."""
        while self.heartbeat.is_shared and self.heartbeat.read().stage < stage:
            self.tick(stage, hold)

    def act_during(self, turns: Iterable[object]) -> None:
        """For work that moves nothing, such as a replay."""
        self.heartbeat.send()
        for _ in turns:
            self.tick()
        self.wait_for_others()

    def _pass_on(self, kind: int) -> None:
        number, handler = self._handlers.get(kind, (0, None))
        self.raised = True
        if kind == _TERMINATE:
            for users in self._users_handlers(handler):
                users(number, None)
            raise self._package().utilities.exceptions.SIGTERMException
        if handler is not None:
            handler(number, None)
        elif kind == _INTERRUPT:
            raise KeyboardInterrupt
        self.raised = False

    def _users_handlers(self, handler: Any) -> list[Any]:
        """Those that Lightning chained behind its own."""
        package = self._package()
        chained = getattr(handler, "signal_handlers", [handler])
        lightnings = names.signal_connector_class(package)
        return [each for each in chained if callable(each) and not isinstance(getattr(each, "__self__", 0), lightnings)]

    def _package(self) -> Any:
        return lightning_module(self.trainer)
