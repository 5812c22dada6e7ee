"""Opens an HTML report in headless Chromium, uses it as a reader would, and prints what it saw as JSON."""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update"]


def width(element):
    return element.bounding_box()["width"]


def use_flame_graph(page):
    frames = page.locator(".flame button")
    own = page.locator(".flame button.own").all()
    narrowest = min(reversed(own or frames.all()), key=width)
    page.fill("#flame input", narrowest.inner_text())
    seen = {"matches": page.locator(".flame .match").count(), "matched": page.inner_text("#flame output")}
    shares = [width(narrowest) / width(frames.first)]
    for frame in (narrowest, frames.first):
        frame.dispatch_event("click")
        shares.append(width(narrowest) / width(frames.first))
    return {**seen, "shares": shares, "frames": frames.all_inner_texts()}


def use_chart(page):
    figure = page.locator("figure").first
    legend = figure.locator(".legend").inner_text()
    figure.locator(".plot").hover()
    return {
        "legends": [legend, figure.locator(".legend").inner_text()],
        "pointer": page.inner_text(".pointer"),
    }


def browse(page, path):
    seen = {"requests": [], "errors": []}
    page.on("request", lambda request: seen["requests"].append(request.url))
    page.on("pageerror", lambda error: seen["errors"].append(str(error)))
    page.on("console", lambda message: seen["errors"].append(message.text))
    page.on("dialog", lambda dialog: (seen["errors"].append("a dialog opened"), dialog.dismiss()))
    page.goto(Path(path).resolve().as_uri())
    for summary in page.locator("summary").all():
        summary.click()
    seen["verdict"], seen["text"] = page.inner_text("h1"), page.inner_text("body")
    seen["sections"] = page.eval_on_selector_all("section", "all => all.map(it => it.id || it.className)")
    seen["tags"] = page.evaluate("[...new Set([...document.querySelectorAll('*')].map(it => it.localName))]")
    seen["scripts"], seen["charts"] = page.locator("script").count(), page.locator("figure svg").count()
    seen["chart"] = use_chart(page) if seen["charts"] else None
    seen["flame"] = use_flame_graph(page) if "flame" in seen["sections"] else None
    seen["backgrounds"] = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        seen["backgrounds"].append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    page.set_viewport_size({"width": 380, "height": 800})
    seen["overflow"] = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    seen["requests"].remove(page.url)
    return seen


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
    print(json.dumps([browse(browser.new_page(), path) for path in sys.argv[1:]]))
