from stream.client.faust_channel import ChannelApp


async def test_faust_lifecycle_is_not_logged_as_the_product(tmp_path, caplog):
    class DerivedApp(ChannelApp):
        pass

    with caplog.at_level("INFO"):
        async with DerivedApp("derived", tmp_path).run_agents():
            pass
    assert {record.name for record in caplog.records if "DerivedApp" in record.getMessage()} == {"faust"}
