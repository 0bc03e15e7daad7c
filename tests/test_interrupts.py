"""Ctrl-C waits for a safe point, and its handler is always put back."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowroute.trials.interrupts import deferring_interrupts, deliver_interrupt

pytestmark = pytest.mark.usefixtures("ctrl_c")


@pytest.fixture
def seen(ctrl_c):
    """Gets an item for each call of the program's own handler."""
    seen = []
    signal.signal(signal.SIGINT, lambda number, _: seen.append(number))
    return seen


def test_an_interrupt_reaches_the_programs_handler_once_at_the_next_safe_point(ctrl_c, seen):
    with deferring_interrupts():
        ctrl_c()
        assert seen == []
        deliver_interrupt()
        assert seen == [signal.SIGINT]
    assert seen == [signal.SIGINT]


def test_an_interrupt_waits_for_the_end_of_the_outermost_block(ctrl_c, seen):
    handler = signal.getsignal(signal.SIGINT)
    with deferring_interrupts():
        with deferring_interrupts():
            ctrl_c()
        assert seen == []
    assert (seen, signal.getsignal(signal.SIGINT)) == ([signal.SIGINT], handler)


def test_a_second_interrupt_does_not_wait(ctrl_c):
    with deferring_interrupts():
        ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_error_in_the_block_loses_neither_the_interrupt_nor_the_handler(ctrl_c):
    with pytest.raises(KeyboardInterrupt), deferring_interrupts():
        _ = ctrl_c(), 1 / 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_signal_without_a_python_handler_is_left_alone():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with deferring_interrupts():
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_neither_defers_nor_delivers(ctrl_c, seen):
    def elsewhere():
        with deferring_interrupts():
            deliver_interrupt()
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() is signal.getsignal(signal.SIGINT)
        with deferring_interrupts():
            ctrl_c()
            pool.submit(elsewhere).result()
            assert seen == []
