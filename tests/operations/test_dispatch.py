import os
import signal
import subprocess
import sys

import psutil
import pytest
from processes import running, wait_for

from ccn_tasks import InputError, load


def test_an_unexpected_error_reaches_the_server_without_its_text():
    from ccn_tasks.operations.dispatch import redact_errors

    secret = "Private Person"
    with pytest.raises(RuntimeError, match="KeyError") as caught:
        redact_errors(redact_errors(lambda: {}[secret]))()
    assert (secret in str(caught.value), caught.value.__context__) == (False, None)
    with pytest.raises(InputError, match="has none"):
        redact_errors(load)("nowhere")


WORKING = """
import os, pathlib, time
from ccn_tasks.processes import in_processes
list(in_processes([lambda: pathlib.Path(str(os.getpid())).touch() or time.sleep(600)] * 2))
"""


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="on one core, there are no workers")
def test_workers_end_with_their_parent(tmp_path):
    with running(sys.executable, "-c", WORKING, cwd=tmp_path) as parent:
        worker = psutil.Process(int(wait_for(lambda: list(tmp_path.iterdir()))[0].name))
        assert worker.pid != parent.pid
        parent.send_signal(signal.SIGTERM)
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 60)


STUCK = """
import signal, time
from ccn_tasks.operations import limits
limits.GRACE = 0.5
with limits.time_limit("1s", "the limit"):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # as in native code, where Python handles no signal
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_deployed_run_that_cannot_be_interrupted_is_ended():
    environment = os.environ | {"PREFECT__RUNTIME__DEPLOYMENT__ID": "any"}
    ended = subprocess.run([sys.executable, "-c", STUCK], env=environment, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "Timeout (0:00:01.5" in ended.stderr) == (1, True)
