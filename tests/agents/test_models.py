"""The model commands give the same results for a cluster as for the file that was sent to it."""

import json


def test_model_commands_agree_between_a_cluster_and_a_file(cluster, traffic_file):
    cluster.configure(by="device")
    path = traffic_file()
    cluster.send_files(path)
    cluster.start_worker()
    cluster.wait_until_counted()
    for command, result_key in (
        (["forecast"], "days"),
        (["waits"], "steps"),
        (["backtest"], "cuts"),
        (["simulate", "--where", "device=mobile", "--rate", "lead=+10%"], "difference"),
    ):
        cluster_result, file_result = (
            json.loads(cluster.run_command(*command, *files, "--json").stdout) for files in ([], [path])
        )
        assert cluster_result[result_key]
        assert cluster_result == file_result
