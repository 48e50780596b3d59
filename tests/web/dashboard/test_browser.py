"""The dashboard and the HTML report in Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.support.server import encode_events, run_cli
from tests.support.threaded_server import ThreadedServer
from tests.web.dashboard.conftest import RULES

pytestmark = [pytest.mark.browser, pytest.mark.integration]

# For each view's title: a card that appears once its data has loaded, and its number of charts.
VIEWS = {
    "Overview": ("Funnel: signup", 2),
    "Trend": ("Step rates", 3),
    "Segments": ("Where they differ", 0),
    "Waits": ("Each step by segment", 3),
    "What if": ("Reaching each step", 0),
    "Ads": ("Ads by product", 0),
    "Attribution": ("Models compared", 0),
    "Alerts": ("Every alert", 0),
    "Live feed": ("Latest transitions", 0),
    "People": (None, 0),
    "Pipeline": ("Agents", 0),
}
SERVER_ONLY_VIEWS = {"What if", "Live feed", "People", "Pipeline"}
# Contains a spreadsheet formula, HTML and a Plotly template.
MARKUP_NAME = (
    '=1+1</script><img src=//outside.invalid onerror="alert(1)"><a href="//outside.invalid">%{x}</a>&amp;'
)


def locate_card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def locate_metric(page, label):
    return page.locator(".metrics > div", has=page.get_by_text(label, exact=True)).locator(".metric-value")


def open_view(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)
    expect(page.locator(".view[aria-busy=false]")).to_be_visible()


def assert_views_render(page, titles):
    for title in titles:
        open_view(page, title)
        card_title, chart_count = VIEWS[title]
        content = locate_card(page, card_title) if card_title else page.get_by_text("Look someone up")
        expect(content).to_be_visible()
        expect(page.locator(".chart:has(.trace)")).to_have_count(chart_count)
        assert not re.search(r"NaN|undefined|\[object|null", page.locator("main").inner_text()), title
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), title


def export_csv(page, card_title):
    with page.expect_download() as download:
        locate_card(page, card_title).get_by_role("button", name="Export CSV").click()
    return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))


def write_html_report(path, *arguments):
    """Run `report --html` with `arguments`, and return the URL of `path`."""
    run_cli("report", *arguments, "--html", path)
    return path.as_uri()


def encode_with_default_timestamp(*events):
    return encode_events({"timestamp": "2026-03-01T10:00:00Z", **event} for event in events)


@pytest.mark.parametrize(("width", "color_scheme"), [(1280, "light"), (360, "dark")])
def test_every_view_renders_within_viewport(page, server, width, color_scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=color_scheme)
    page.goto(server.url)
    assert_views_render(page, VIEWS)


def test_filters_are_stored_in_url(page, server):
    page.goto(server.url)
    unfiltered_pending = f"{server.get_json('report')['funnels'][0]['pending']:,}"
    expect(locate_metric(page, "Pending")).to_have_text(unfiltered_pending)
    page.get_by_label("Dates").select_option("Last 7 days")
    page.get_by_label("device").select_option("tablet")
    # The last event is on 31 January, Paris time.
    view = server.get_json("funnel", count="journeys", segment="device=tablet", **{"from": "2026-01-25"})
    expected_counts = [step["reached"] for step in view["counts"]["steps"]]
    for _ in range(2):
        expect(locate_metric(page, "Entered")).to_have_text(f"{expected_counts[0]:,}")
        page.reload()
    assert [int(row["Reached"]) for row in export_csv(page, "Funnel: signup")] == expected_counts

    page.goto(f"{server.url}#from=2020-01-01&to=2020-01-02")
    page.get_by_role("button", name="Clear the filters").click()
    expect(locate_metric(page, "Pending")).to_have_text(unfiltered_pending)


def test_simulation_and_person_lookup_work_from_keyboard(page, server):
    page.goto(f"{server.url}#view=what-if")
    slider = page.get_by_role("group", name="lead").get_by_role("slider", name="Rate")
    slider.press("ArrowRight")
    simulation = server.client.post("api/simulate", json={"rate_factors": {"lead": 1.05}}).json()
    expected_gain = simulation["difference"]["converted"]["expected"]
    expect(locate_card(page, "Reaching each step")).to_contain_text(f"+{expected_gain:,.0f}")
    expect(slider).to_be_focused()

    page.get_by_role("link", name="People").press("Enter")
    page.get_by_role("searchbox").fill("user-0-4")
    page.keyboard.press("Enter")
    expected_explanation = server.get_json("person", id="user-0-4")["funnels"][0]["why"]["users"][0]
    expect(locate_card(page, "Funnel: signup")).to_contain_text(expected_explanation)


def test_theme_persists_across_reload(page, server):
    page.goto(server.url)
    page.get_by_role("button", name="Dark theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")


def test_page_updates_on_new_events_and_reports_outage(page, tmp_path):
    read_token = "r" * 16
    with ThreadedServer(tmp_path, read_token=read_token) as server:
        page.goto(server.url.replace("//", f"//any:{read_token}@"))
        expect(page.get_by_text("Waiting for the first event")).to_be_visible()
        for user_id in (1, 2):
            event = {"type": "signup_state", "state": "session", "user_id": user_id}
            server.ingest_events(encode_with_default_timestamp(event))
            expect(locate_metric(page, "Entered")).to_have_text(str(user_id))
        for title in VIEWS:
            open_view(page, title)
            # Two events are too few to simulate from.
            expect(page.get_by_text("This cannot be shown")).to_have_count(int(title == "What if"))
        open_view(page, "Overview")
        assert all("status of 400" in error for error in page.console_errors)
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(locate_metric(page, "Entered")).to_have_text("2")
    page.close()
    page.console_errors.clear()


def test_markup_in_names_is_escaped_in_pages_charts_and_csv(page, tmp_path):
    fields = dict.fromkeys(
        ("user_id", "campaign", "channel", "ad", "company", "product", "landing_page"), MARKUP_NAME
    )
    json_lines = encode_with_default_timestamp(
        {"type": "ad_click", **fields},
        {"type": "signup_state", "state": "session", **fields},
        {"type": "signup_state", "state": MARKUP_NAME, **fields, "timestamp": "2026-03-01T11:00:00Z"},
        {"type": "purchase", "value": 5, **fields, "timestamp": "2026-03-01T12:00:00Z"},
    )
    events_path = tmp_path / "events.jsonl"
    events_path.write_bytes(json_lines)
    flags = ("--by", "campaign", "--steps", f"session,{MARKUP_NAME}")
    report_url = write_html_report(tmp_path / "report.html", events_path, *flags)

    def assert_name_is_text(*titles):
        for title in titles:
            open_view(page, title)
            expect(page.locator("main")).to_contain_text(MARKUP_NAME[:20])
            assert page.locator("main img, main script, main svg a, main a[href*='//outside']").count() == 0

    with ThreadedServer(tmp_path / "data", by="campaign", steps=["session", MARKUP_NAME]) as server:
        invalid_event = encode_with_default_timestamp({"type": MARKUP_NAME, **fields})
        server.ingest_events(json_lines + b"\n" + invalid_event)
        for url in (report_url, server.url):
            page.goto(url)
            assert_name_is_text("Overview", "Trend", "Waits", "Ads", "Attribution", "Segments")
            assert export_csv(page, "Conversion by segment")[0]["campaign"] == f"'{MARKUP_NAME}"
        page.get_by_role("link", name=MARKUP_NAME).first.click()
        expect(page.get_by_label("campaign")).to_have_value(MARKUP_NAME)
        expect(locate_metric(page, "Converted")).to_have_text("1")
        assert_name_is_text("Pipeline", "Live feed")
        page.get_by_role("link", name=MARKUP_NAME).first.click()
        expect(locate_card(page, "Events")).to_contain_text(MARKUP_NAME)
        page.close()


def test_step_rates_skip_optional_step_and_overview_shows_revenue_and_drop_offs(page, tmp_path):
    journeys = [["cart", "coupon", "purchase"], ["cart", "purchase"], ["cart", "purchase"], ["cart", "help"]]
    purchase = {"type": "purchase", "product": "pen", "value": 2.5}
    events = [
        {"user_id": user_id, "device": "mobile", "timestamp": f"2026-03-01T10:0{minute}:00Z"}
        | (purchase if name == "purchase" else {"type": "signup_state", "state": name})
        for user_id, journey in enumerate(journeys)
        for minute, name in enumerate(journey)
    ]
    # Advances the as-of time past the window, so that the unfinished journey is lost.
    events.append(
        {"type": "signup_state", "state": "help", "user_id": 9, "timestamp": "2026-05-01T00:00:00Z"}
    )
    steps = ["cart", {"name": "coupon", "optional": True}, "purchase"]
    with ThreadedServer(tmp_path, by="device", steps=steps, shards=1) as server:
        server.ingest_events(encode_events(events))
        page.goto(server.url)
        assert export_csv(page, "Revenue by step") == [
            {"Step": "purchase", "Purchases": "3", "Revenue": "7.5"}
        ]
        assert export_csv(page, "What the lost did next") == [
            {"Lost after": "cart", "Did next": "help", "Lost": "1", "Share": "1"}
        ]
        open_view(page, "Segments")
        (row,) = export_csv(page, "Where they differ")
        assert (row["cart → coupon"], row["cart → purchase"]) == ("0.25", "0.75")
        open_view(page, "Trend")
        chart = locate_card(page, "Step rates").locator(".js-plotly-plot")
        assert chart.evaluate("chart => chart.data.map((trace) => trace.y[0])") == [0.25, 0.75]
        page.close()


def test_html_report_has_same_views_and_values_as_server(page, server, events_path, tmp_path):
    flags = [argument for name, value in RULES.items() for argument in (f"--{name}", value)]
    page.goto(write_html_report(tmp_path / "report.html", events_path, *flags))
    report_views = [title for title in VIEWS if title not in SERVER_ONLY_VIEWS]
    assert_views_render(page, report_views)
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(len(report_views))
    open_view(page, "Segments")
    page.get_by_label("Compare by").select_option("channel")
    expect(locate_card(page, "Conversion by segment")).to_contain_text("search")
    rates = [float(row["Rate"]) for row in export_csv(page, "Conversion by segment")]
    assert rates == [segment["rate"] for segment in server.get_json("segments", by="channel")["segments"]]
