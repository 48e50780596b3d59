def test_funnel_options_give_the_same_counts_on_a_cluster_as_on_a_file(cluster, traffic_file):
    large_purchase = {"event": "purchase", "where": {"value": {"at_least": 50}}, "within": "3d"}
    funnels = [
        {
            "name": "high-value",
            "steps": ["session", {"name": "lead", "optional": True}, "complete", large_purchase],
        },
        {"name": "same-device", "steps": ["session", "lead"], "hold": "device", "ordering": "strict"},
    ]
    cluster.configure(funnels=funnels, by="device", window="10d", exits="cancelled")
    path = traffic_file(exit_state="cancelled")
    cluster.start_worker()
    cluster.send_files(path)
    cluster.assert_matches_files(path)
    assert cluster.get_report(trend="hour")["funnels"] == cluster.get_report(path, trend="hour")["funnels"]
