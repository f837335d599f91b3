import shutil

import pytest
from playwright.sync_api import sync_playwright

from cipr.evaluator import Evaluation, evaluate
from helpers import assistant, build_records, call, record, reply, text, tool, user

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '"></script></style><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7*7 }}'


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_stands_alone_and_shows_data_as_text(tmp_path):
    tools = [tool(f"f{MARKUP}", MARKUP, **{MARKUP: text(MARKUP)})]
    turn = assistant(call(f"f{MARKUP}", **{MARKUP: MARKUP}))
    records = [record(tools=tools, messages=[user(f"Case {n} {MARKUP}"), turn]) for n in range(20)]
    steps = {"prices": ["costlier_equivalent"], "wrapped": [{"reword_request": {"variant": "wrap"}}]}
    perturbations = {name: {"steps": own, "group": MARKUP} for name, own in steps.items()}
    dataset = build_records(tmp_path, records, canonicalize=False, perturbations=perturbations)

    def agent(request):
        is_lost = "Request:\nCase 1" in request.messages[0].content
        return reply(content=MARKUP) if is_lost else reply(*turn["tool_calls"])

    evaluate(Evaluation(data=str(dataset.folder), model=MARKUP, out=str(tmp_path / "run")), agent)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        page, loaded, problems = browser.new_page(), [], []
        page.on("request", lambda request: loaded.append(request.url))
        page.on("console", problems.append)
        page.on("pageerror", problems.append)
        page.goto((tmp_path / "run/report.html").as_uri())

        assert page.inner_text("h1") == f"Robustness of {MARKUP}"
        assert (len(loaded), problems, page.evaluate("window.ran")) == (1, [], None)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)

        assert page.locator(".drops .figure").all_inner_texts() == ["100.0", "55.0"]
        widths = [bar.bounding_box()["width"] for bar in page.locator(".drops .bar").all()]
        assert widths[1] / widths[0] == pytest.approx(0.55, abs=0.01)
        assert page.locator(".legend span").all_inner_texts() == ["no call", "decoy"]

        assert page.locator(".flip:visible").count() == 20 + 11
        page.select_option("[name=perturbation]", "prices")
        page.fill("[name=text]", "case 7 ")
        page.locator(".flip:visible summary").click()
        left, right = page.locator(".flip:visible .side").all()
        assert left.bounding_box()["y"] == right.bounding_box()["y"]
        assert [side.locator("h4").inner_text() for side in (left, right)] == [
            "original: right",
            "prices: decoy",
        ]
        assert [side.locator(".tool").count() for side in (left, right)] == [1, 2]
        assert left.locator(".tool p").first.inner_text() == MARKUP
