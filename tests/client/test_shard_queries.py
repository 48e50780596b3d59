"""Attribution and conversion probabilities from a cluster equal those from the file that it was sent."""

import json


def test_attribute_and_chances_on_a_cluster_match_the_file(cluster, traffic_file):
    cluster.configure(by="weekday", traits="device,channel", half_life="1d")
    path = traffic_file()
    cluster.send_files(path)
    cluster.start_worker()
    cluster.wait_until_counted()
    for command, rows_key in (
        (["attribute", "--order", "2"], "channels"),
        (["attribute", "--model", "time-decay"], "channels"),
        (["chances"], "people"),
    ):
        cluster_result = json.loads(cluster.run_command(*command, "--json").stdout)
        file_result = json.loads(cluster.run_command(*command, path, "--json").stdout)
        assert cluster_result[rows_key]
        assert cluster_result == file_result
