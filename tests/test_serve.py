import os
import signal

import psutil
from processes import free_port, listed, listening, running, wait_for
from studies import shop

from ccn_tasks.operations.store import Store


def test_serve_starts_a_local_server_trains_and_scores_on_schedule(study_file, tmp_path):
    study, port, store = study_file(operations={"score_every": "20s"}), free_port(), Store(tmp_path / "store")
    environment = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    environment |= {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_RUNNER_POLL_FREQUENCY": "2"}
    with running("ccn", "serve", study, "--port", port, env=environment) as serving:
        wait_for(store.head)
        shop(30).to_csv(tmp_path / "inbox" / "a.csv", index=False)
        wait_for(lambda: store.records("scored"))
        api = f"http://127.0.0.1:{port}/api"
        assert [len(deployment["schedules"]) for deployment in listed(api, "deployments")] == [1, 1]
        wait_for(
            lambda: any(run["auto_scheduled"] and run["state_type"] == "COMPLETED" for run in listed(api, "flow_runs"))
        )
        assert {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == port} == {
            "127.0.0.1"
        }
        serving.send_signal(signal.SIGKILL)
        wait_for(lambda: not listening(port))
