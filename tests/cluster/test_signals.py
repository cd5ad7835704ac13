import signal

import pytest

from pnpscale.cluster.signals import Signals


def test_only_a_second_ctrl_c_aborts_the_save():
    with Signals() as signals:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
        assert signals.caught == signal.SIGTERM
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
